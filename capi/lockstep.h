/* Lockstep's kernels for a trainer, as C. Given the same inputs they give the daemon's bits.
 *
 * kernels/ops.h and the headers that it includes say what each op computes, under the same names. A
 * function that returns int returns 0, or -1 with a message in lockstep_error(). Shapes and types
 * are checked; indices, which live on the device, are not. Pointers are the device's unless they
 * are called host. Any thread may call any function. */
#ifndef LOCKSTEP_H
#define LOCKSTEP_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): it is C. */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { LOCKSTEP_BF16 = 0, LOCKSTEP_F32 = 1 };
enum { LOCKSTEP_SOFTMAX = 0, LOCKSTEP_SIGMOID = 1, LOCKSTEP_SQRT_SOFTPLUS = 2 };
enum { LOCKSTEP_SWIGLU_SILU = 0, LOCKSTEP_SWIGLU_OAI = 1 };
enum { LOCKSTEP_IPC_HANDLE_BYTES = 64, LOCKSTEP_NCCL_ID_BYTES = 128 };
/* A GPU reads rows in vectors of this many bytes, so a matrix must start at a multiple of it. */
enum { LOCKSTEP_ALIGNMENT = 16 };

/* Row-major, with `stride` elements from one row to the next. */
typedef struct {
  void* data;
  int32_t dtype, rows, cols;
  int64_t stride;
} lockstep_matrix;

/* Dense and row-major: [groups, rows = outputs, cols = inputs]. */
typedef struct {
  void* data;
  int32_t dtype, groups, rows, cols;
} lockstep_weight;

typedef struct {
  int32_t scoring, top_k, normalize, num_groups, top_groups;
  float scale;
} lockstep_routing_rule;

/* `sequences` is [count, 4]: first query, queries, keys, and an index into `first_keys`, which
 * holds the row of k and v at which a sequence's keys begin. The indices must ascend. */
typedef struct {
  const int32_t* sequences;
  const int32_t* first_keys;
  int32_t count, max_queries, max_keys;
} lockstep_sequences;

/* `sequences` is [count, 4]: first token, tokens, the row of `states` to start from or -1 for
 * zeros, and 0. They cover the rows in order, and none starts from a row that another stores.
 * `stores`, which may be null, has for each token the row that takes the state after it, or -1.
 * `states` may have no rows. No sequence is longer than `max_tokens`. */
typedef struct {
  const int32_t* sequences;
  int32_t count, max_tokens;
  const int32_t* stores;
  lockstep_matrix states;
} lockstep_recurrences;

/* `adjacent` is interleaved RoPE, and `narrow_table` downcasts the table. */
typedef struct {
  int32_t first, adjacent, narrow_table, inverse;
} lockstep_rope_form;

/* Each token's position and the index of its sequence. `max_length` exceeds every position. */
typedef struct {
  const int32_t* positions;
  const int32_t* sequences;
  int32_t max_length;
} lockstep_places;

/* One row for every `ratio` tokens. Those of sequence s are consecutive, from row
 * starts[s] / ratio on, and `ratio` divides starts[s]. With a ratio of 0 there are none. */
typedef struct {
  lockstep_matrix rows;
  const int32_t* starts;
  int32_t ratio;
} lockstep_entries;

/* A query's entries of `distant`, and then its last `window` of `recent`, whose ratio is 1, or 0
 * without a window. `selected` is [tokens, top_k], or null for every entry that is complete. */
typedef struct {
  lockstep_entries distant;
  const int32_t* selected;
  int32_t top_k;
  lockstep_entries recent;
  int32_t window;
} lockstep_keys;

typedef struct {
  int32_t streams, sinkhorn_rounds;
  float epsilon;
} lockstep_stream_rule;

/* The constants that the daemon takes from a config.json. */
typedef struct {
  int32_t head_dim, rotary_dim, router_is_fp32, qk_norm;
  float norm_epsilon, attention_scale, logits_divisor, swiglu_limit;
  lockstep_routing_rule rule;
  /* Of MLA, whose norms have an epsilon of their own. `plain_dim` is qk_nope_head_dim. */
  int32_t kv_rank, plain_dim, adjacent_rope;
  float latent_epsilon;
  /* Of indexers, compressed attention and hyper-connections: 0 in a model that has none. */
  int32_t index_dim, index_top_k, window, output_groups;
  lockstep_stream_rule streams;
} lockstep_model;

/* Each switch is the daemon's flag of that name. */
typedef struct {
  int32_t dtype, moe_gate_fp32, rope_fp32, high_precision_norm, lm_head_fp32;
} lockstep_precision;

typedef struct lockstep_device lockstep_device;

/* Of this thread's last failure. */
const char* lockstep_error(void);
int32_t lockstep_numerics_version(void);
/* The `model_type` of every family that the daemon serves, with ", " between them. */
const char* lockstep_model_types(void);
int32_t lockstep_has_family(const char* model_type);
/* Whether the daemon samples greedily at that temperature, and so gives log-probs at 1. */
int32_t lockstep_is_greedy(float temperature);

int lockstep_read_config(const char* json, lockstep_model* model);
/* As JSON, every layer's constants, the tensors' names, and where that precision rounds. The text
 * lasts until this thread's next call of this function. */
int lockstep_describe_model(const char* json, lockstep_precision precision, const char** spec);
/* The `numerics` of GetServerInfo for that config.json. The text lasts until this thread's next
 * call of this function. */
int lockstep_describe_numerics(const char* json, lockstep_precision precision,
                               const char** numerics);
/* Fails with the first field in which two such texts differ, and both of its values. */
int lockstep_compare_numerics(const char* trainer, const char* server);
/* Fills host memory: [positions, rotary_dim]. `compressed` asks for the table of the layers of
 * compressed attention that have a compressor. */
int lockstep_rope_table(const char* json, int32_t compressed, int32_t positions, float* table);

/* These run the self-check. On a CPU an op has finished when it returns. On a GPU it has been
 * queued on `stream`, a cudaStream_t; open the GPU once for each stream. */
int lockstep_open_cpu(int32_t threads, lockstep_device** device);
/* A CPU that gives the bits of that arithmetic: "hopper", "ampere", or its own "fma". */
int lockstep_open_cpu_as(const char* arithmetic, int32_t threads, lockstep_device** device);
int lockstep_open_cuda(int32_t ordinal, void* stream, lockstep_device** device);
void lockstep_close(lockstep_device* device);
/* Of its bf16 GEMMs, as GetServerInfo spells it. */
const char* lockstep_arithmetic(const lockstep_device* device);
/* Names memory for Control.UpdateWeights. `handle` and `offset` are the host's. */
int lockstep_export(lockstep_device* device, const void* data, int64_t bytes,
                    char handle[LOCKSTEP_IPC_HANDLE_BYTES], int64_t* offset);

/* Rank 0 of an NCCL group, for Control.JoinBroadcast. Opening and broadcasting wait for the others,
 * for up to `seconds`, or until `give_up`, which may be null, returns other than 0. After a failure
 * the group can only be closed. `id` is the host's. */
typedef struct lockstep_nccl lockstep_nccl;
int lockstep_nccl_id(lockstep_device* device, char id[LOCKSTEP_NCCL_ID_BYTES]);
int lockstep_nccl_open(lockstep_device* device, const char id[LOCKSTEP_NCCL_ID_BYTES],
                       int32_t world_size, int32_t seconds, int (*give_up)(void),
                       lockstep_nccl** group);
int lockstep_nccl_broadcast(lockstep_nccl* group, void* data, int64_t bytes);
void lockstep_nccl_close(lockstep_nccl* group);

int lockstep_scale(lockstep_device* device, lockstep_matrix x, float multiplier, float divisor);
/* `weight` may be null. */
int lockstep_rms_norm(lockstep_device* device, lockstep_matrix x, const float* weight,
                      int32_t width, float epsilon, int32_t high_precision, lockstep_matrix out);
int lockstep_gated_norm(lockstep_device* device, lockstep_matrix x, lockstep_matrix gate,
                        const float* weight, int32_t width, float epsilon, lockstep_matrix out);
/* `weight` may be null. */
int lockstep_sigmoid_gate(lockstep_device* device, lockstep_matrix x, lockstep_matrix gate,
                          const float* weight, lockstep_matrix out);
int lockstep_layer_norm(lockstep_device* device, lockstep_matrix x, const float* weight,
                        const float* bias, float epsilon, lockstep_matrix out);
int lockstep_rope(lockstep_device* device, lockstep_matrix x, int32_t head_dim, int32_t rotary_dim,
                  const int32_t* positions, const float* table, int32_t fp32,
                  lockstep_rope_form form, lockstep_matrix out);
/* `bias`, `offsets` and `sources` may be null. */
int lockstep_matmul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight,
                    const float* bias, const int32_t* offsets, const int32_t* sources,
                    lockstep_matrix out);
/* The same, but `biases` is [groups, outputs], or null. */
int lockstep_grouped_matmul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight,
                            const float* biases, const int32_t* offsets, const int32_t* sources,
                            lockstep_matrix out);
/* The groups' columns lie side by side, in x and in `out`. */
int lockstep_block_matmul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight,
                          lockstep_matrix out);
/* Each matrix is `groups` of them, one below the other, and may have any width. */
int lockstep_merge_lora(lockstep_device* device, int32_t groups, lockstep_matrix weight,
                        lockstep_matrix up, lockstep_matrix down, float scale, lockstep_matrix out);
/* `limit` is rounded to the type of `out`, and may be infinite. */
int lockstep_swiglu(lockstep_device* device, lockstep_matrix gate, lockstep_matrix up, float limit,
                    lockstep_matrix out);
/* The same in any form. That of lockstep_swiglu is LOCKSTEP_SWIGLU_SILU. */
int lockstep_swiglu_as(lockstep_device* device, int32_t form, lockstep_matrix gate,
                       lockstep_matrix up, float limit, lockstep_matrix out);
/* `log_sum_exp` may be null. */
int lockstep_attention(lockstep_device* device, lockstep_matrix q, lockstep_matrix k,
                       lockstep_matrix v, int32_t head_dim, float scale, lockstep_sequences batch,
                       lockstep_matrix out, float* log_sum_exp);
/* The same over a sliding window, unless that is 0, and with `sinks`, unless that is null. */
int lockstep_windowed_attention(lockstep_device* device, lockstep_matrix q, lockstep_matrix k,
                                lockstep_matrix v, int32_t head_dim, float scale, int32_t window,
                                const float* sinks, lockstep_sequences batch, lockstep_matrix out,
                                float* log_sum_exp);
int lockstep_causal_conv(lockstep_device* device, lockstep_matrix x, const float* weight,
                         int32_t taps, lockstep_recurrences batch, lockstep_matrix out);
int lockstep_delta_rule(lockstep_device* device, lockstep_matrix q, lockstep_matrix k,
                        lockstep_matrix v, lockstep_matrix b, lockstep_matrix a, const float* a_log,
                        const float* dt_bias, int32_t key_dim, lockstep_recurrences batch,
                        lockstep_matrix out);
/* `places` has a token for each row of `out`, and values.ratio is the length of a run. Unlike other
 * entries, the values and gates have a row a token: that of sequence s from row starts[s] on. */
int lockstep_pool(lockstep_device* device, lockstep_entries values, lockstep_matrix gates,
                  const float* bias, lockstep_places places, lockstep_matrix out,
                  int32_t* first_positions, int32_t* entry_rows);
int lockstep_select(lockstep_device* device, lockstep_matrix q, lockstep_matrix weights,
                    lockstep_entries keys, lockstep_places places, int32_t top_k,
                    int32_t* selected);
/* `sinks` may be null. */
int lockstep_sparse_attention(lockstep_device* device, lockstep_matrix q, int32_t heads,
                              lockstep_keys keys, lockstep_places places, float scale,
                              const float* sinks, lockstep_matrix out);
int lockstep_read_streams(lockstep_device* device, lockstep_matrix x, lockstep_matrix coefficients,
                          const float* scale, const float* base, float norm_epsilon,
                          lockstep_stream_rule rule, lockstep_matrix out);
int lockstep_write_streams(lockstep_device* device, lockstep_matrix x, lockstep_matrix delta,
                           lockstep_matrix coefficients);
int lockstep_gate(lockstep_device* device, lockstep_matrix x, const float* weight,
                  lockstep_matrix out);
/* The same with a bias on the logits, which may be null. */
int lockstep_biased_gate(lockstep_device* device, lockstep_matrix x, const float* weight,
                         const float* bias, lockstep_matrix out);
/* `table` and `token_ids` may be null. */
int lockstep_route(lockstep_device* device, lockstep_matrix logits, const float* bias,
                   lockstep_routing_rule rule, int32_t weight_dtype, const int32_t* table,
                   const int32_t* token_ids, int32_t* expert_ids, float* weights);
int lockstep_dispatch(lockstep_device* device, const int32_t* expert_ids, int32_t tokens,
                      int32_t top_k, int32_t num_experts, int32_t* offsets, int32_t* sources,
                      int32_t* slot_rows);
int lockstep_combine(lockstep_device* device, lockstep_matrix rows, const int32_t* expert_ids,
                     const float* weights, const int32_t* slot_rows, int32_t top_k,
                     lockstep_matrix out);
int lockstep_log_probs(lockstep_device* device, lockstep_matrix logits, const float* temperatures,
                       const int32_t* token_ids, float* out);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif
