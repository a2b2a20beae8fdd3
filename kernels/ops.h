// The op interface: all the arithmetic of a forward pass and of sampling.
//
// The comments say what each op computes. kernels/reference/ says it exactly, and is the
// specification. B(x) rounds to the type of the op's output, unless another is named.
//
// These hold for every op:
//  - An output row depends on its own inputs alone, never on how many rows there are.
//  - Zero rows are legal.
//  - Pointers are the backend's memory. Outputs overlap no input, except where stated.
//  - Per-channel vectors (biases, norm weights) are fp32, holding values already rounded to the
//    activation type where the model rounds them.
//  - Shapes are the caller's responsibility (ShapeLimits in device.h). Nothing is allocated.
#pragma once

#include <cstdint>

#include "kernels/hyper_connection_ops.h"
#include "kernels/recurrent_ops.h"
#include "kernels/sparse_ops.h"
#include "kernels/swiglu.h"
#include "kernels/views.h"

namespace lockstep {

// out[i] = table[token_ids[i]]. The types are equal.
struct EmbedArgs {
  Weight table;
  const int32_t* token_ids = nullptr;
  Matrix out;
};

// to[to_rows[i]] = B(from[from_rows[i]]) for i < count. A null index means i itself, and kNoRow in
// either copies nothing. `to` may be `from`, if no row is both read and written.
struct CopyRowsArgs {
  int count = 0;
  Matrix from;
  const int32_t* from_rows = nullptr;
  Matrix to;
  const int32_t* to_rows = nullptr;  // distinct, except for rows that are equal
};

// Puts matrices side by side, as an all-gather leaves them. Piece i is the columns from cuts[i] to
// cuts[i + 1] of `out`. The pieces are dense, have its type and its rows, and follow one another.
struct JoinColumnsArgs {
  static constexpr int kMostPieces = 64;

  void* pieces = nullptr;
  int count = 0;
  int32_t cuts[kMostPieces + 1] = {};  // from 0 to out.cols; each is a width
  Matrix out;

  LS_HOST_DEVICE Matrix Piece(int first_col, int end_col) const {
    const int64_t before = int64_t{out.rows} * first_col * SizeOf(out.dtype);
    return Matrix::Dense(static_cast<char*>(pieces) + before, out.dtype, out.rows,
                         end_col - first_col);
  }
};

// x = B(x * multiplier / divisor), in place.
struct ScaleArgs {
  Matrix x;
  float multiplier = 1;
  float divisor = 1;
};

// x = B(x + B(delta * multiplier)), in place. The types are equal.
struct AddArgs {
  Matrix x;
  Matrix delta;
  float multiplier = 1;
};

// Normalises each run of `width` columns: out = B(weight * Bx(x / sqrt(mean(x^2) + epsilon))),
// where Bx rounds to x's type. `out` may be `x`, or be fp32 when x is not.
// Without a weight, out = B(x * Bx(1 / sqrt(mean(x^2) + epsilon))).
struct RmsNormArgs {
  Matrix x;
  const float* weight = nullptr;  // [width], or null
  int width = 0;
  float epsilon = 0;
  bool high_precision = false;  // leaves Bx out
  Matrix out;
};

// RmsNorm, and then a gate: out = B(RmsNorm(x) * silu(gate)). The types are equal, and `out` may be
// `x`. The weight need not be rounded.
struct GatedNormArgs {
  Matrix x;
  Matrix gate;
  const float* weight = nullptr;  // [width]
  int width = 0;
  float epsilon = 0;
  Matrix out;
};

// out = B(x * B(sigmoid(g))). Without a weight, g is `gate`. With one, a row has a single g, which
// is B(gate . weight), a warp sum of fused multiply-adds. All three have one type, and one shape
// but for the width of such a gate. `out` may be `x`.
struct SigmoidGateArgs {
  Matrix x;
  Matrix gate;
  const float* weight = nullptr;  // [gate.cols], or null
  Matrix out;
};

// out = B((x - mean) / sqrt(variance + epsilon) * weight + bias), over each row. The types are
// equal, and `out` may be `x`.
struct LayerNormArgs {
  Matrix x;
  const float* weight = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
  Matrix out;
};

// How the families' rotations differ.
struct RopeForm {
  int first = 0;                // of a head's rotated channels; it is even
  bool interleaved = false;     // pairs 2i with 2i + 1, and not i with i + rotary_dim / 2
  bool downcast_table = false;  // uses B(cos) and B(sin) even where the rest is fp32
  bool inverse = false;         // negates sin
};

// Rotates `rotary_dim` channels of each head, and copies the rest. `out` may be `x`, or be bf16
// when x is fp32.
struct RopeArgs {
  Matrix x;
  int head_dim = 0;
  int rotary_dim = 0;
  const int32_t* positions = nullptr;  // [x.rows]
  const float* table = nullptr;        // [position][cos, then sin: rotary_dim / 2 of each]
  // True: B(x cos + rot(x) sin), with both products rounded to fp32.
  // False: B(B(x B(cos)) + B(rot(x) B(sin))).
  bool fp32 = false;
  Matrix out;
  RopeForm form;
};

// Which matrix of a Weight each output row of a GEMM takes, and which input row it reads.
struct RowGroups {
  // [groups + 1], from 0 to out.rows or less: rows offsets[g] to offsets[g + 1] take matrix g, and
  // any later ones are undefined. Null for a dense GEMM.
  const int32_t* offsets = nullptr;
  // [out.rows]: the row of x that each output row reads. Null means its own.
  const int32_t* sources = nullptr;
  // How many rows the groups are likely to have together, where out.rows only bounds that; or 0. It
  // sizes the work and never changes a result.
  int expected_rows = 0;
  int bias_stride = 0;  // from one group's bias to the next one's
};

// out = B(x weight^T + bias), with one fp32 accumulator an output that runs upward along K.
// x and the weight have one type; `out` has it too, or is fp32.
struct MatMulArgs {
  Matrix x;
  Weight weight;
  const float* bias = nullptr;  // [weight.rows], or null
  RowGroups groups;
  Matrix out;
};

// A GEMM by a block-diagonal matrix: a MatMul for each group g of the weight, from column
// g * x_step of x to column g * out_step of `out`. Columns between those runs are left alone. All
// types are equal.
struct BlockMatMulArgs {
  Matrix x;
  int x_step = 0;
  Weight weight;
  Matrix out;
  int out_step = 0;
};

// out = B(SwiGluOf(gate, up)). The types are equal. `out` may be either input.
struct SwiGluArgs {
  Matrix gate;
  Matrix up;
  Matrix out;
  float limit = kInfinity;  // a value of that type
  SwiGluForm form = SwiGluForm::kSilu;
};

// MatMul by `gate`, MatMul by `up`, then SwiGlu, with the same bits. All types are equal, and the
// two weights have one shape, layout and quantisation.
struct GatedMatMulArgs {
  Matrix x;
  Weight gate;
  Weight up;
  const float* gate_bias = nullptr;
  const float* up_bias = nullptr;
  RowGroups groups;
  Matrix out;
  float limit = kInfinity;
  SwiGluForm form = SwiGluForm::kSilu;
};

// Merges a LoRA adapter into a weight: out = B(weight + scale * up down). Each element of up down
// is a chain of fp32 fused multiply-adds from +0, in rank order, and one more adds it to the
// weight. Where it is zero, out = B(weight), so a new adapter leaves even the sign of a zero alone.
// The weight and `out` may each have either type, and `out` may be the weight.
struct MergeLoraArgs {
  int groups = 1;  // each matrix is this many, one below the other: one an expert
  Matrix weight;   // [groups * outputs, inputs], as is `out`
  Matrix up;       // fp32 [groups * outputs, rank]
  Matrix down;     // fp32 [groups * rank, inputs]
  float scale = 1;
  Matrix out;
};

// A dropless MoE layer is RouterLogits, Route, Dispatch, two grouped GEMMs and Combine.

// The router's logits: out = B(x weight^T + bias), as warp sums of fp32 fused multiply-adds on
// every backend. The bias is added last. x and `out` may each have either type.
struct RouterLogitsArgs {
  Matrix x;
  const float* weight = nullptr;  // [out.cols, x.cols]
  Matrix out;
  const float* bias = nullptr;  // [out.cols], or null
};

enum class Scoring : uint8_t {
  kSoftmax,       // chooses by logit
  kSigmoid,       // chooses by sigmoid + bias, within the best groups
  kSqrtSoftplus,  // chooses by sqrt(softplus) + bias, and rounds at every step
};

struct RoutingRule {
  Scoring scoring = Scoring::kSoftmax;
  int top_k = 0;
  bool normalize = false;  // the chosen scores are divided by their sum
  // These two are for kSigmoid. A group has two experts or more, and the kept groups together have
  // top_k or more.
  int num_groups = 1;
  int top_groups = 1;
  float scale = 1;  // of the weights, except for kSoftmax
};

// Chooses each row's experts, best first. Ties go to the lower id. Even for NaN logits the ids are
// distinct and in range.
struct RouteArgs {
  Matrix logits;                // [tokens, experts]
  const float* bias = nullptr;  // [experts], unless the rule is kSoftmax or there is a table
  RoutingRule rule;
  DType weight_rounding = DType::kF32;
  int32_t* expert_ids = nullptr;  // out: [tokens, top_k]
  float* weights = nullptr;       // out: [tokens, top_k]
  // For kSqrtSoftplus, or null: [vocabulary, top_k]. A token takes the experts of its id's row, in
  // that order. They are distinct and in range.
  const int32_t* table = nullptr;
  const int32_t* token_ids = nullptr;
};

// Sorts the (token, choice) slots by expert, stably, into one row each. Only the experts from
// `first_expert` on count, `num_experts` of them, and a slot with any other id gets kNoRow.
struct DispatchArgs {
  const int32_t* expert_ids = nullptr;  // [tokens, top_k]
  int tokens = 0;
  int top_k = 0;
  int num_experts = 0;
  int32_t* offsets = nullptr;    // out: [num_experts + 1], for RowGroups
  int32_t* sources = nullptr;    // out: [tokens * top_k], each row's token, for RowGroups
  int32_t* slot_rows = nullptr;  // out: [tokens, top_k], each slot's row
  int first_expert = 0;
};

// out[i] = table[ids[i]] + i * step for i < count.
struct LookUpArgs {
  int count = 0;
  const int32_t* ids = nullptr;
  const int32_t* table = nullptr;
  int step = 0;
  int32_t* out = nullptr;
};

// out[token] = B(sum of weight * rows[slot's row]): a chain of fp32 fused multiply-adds from +0,
// in ascending expert id. A token's experts are distinct. The types are equal.
struct CombineArgs {
  Matrix rows;
  const int32_t* expert_ids = nullptr;  // [tokens, top_k], as are the next two
  const float* weights = nullptr;
  const int32_t* slot_rows = nullptr;
  int top_k = 0;
  Matrix out;
};

// One sequence of an attention batch. Its queries are its last `num_queries` positions.
struct AttentionSequence {
  int32_t first_query = 0;  // a row of q; the sequences cover q's rows in order, with no gaps
  int32_t num_queries = 0;  // one or more
  int32_t num_keys = 0;
  int32_t first_block = 0;  // an index into AttentionBatch::block_table
};

// The key at position p is row block_table[first_block + p / block_size] + p % block_size of K and
// V. Contiguous K and V are thus one KV block a sequence, with any block_size of max_keys or more.
struct AttentionBatch {
  const AttentionSequence* sequences = nullptr;
  int num_sequences = 0;
  const int32_t* block_table = nullptr;
  int block_size = 0;
  // Upper bounds over the sequences. They size the work and never change a result.
  int max_queries = 0;
  int max_keys = 0;
  // What Device::PlanAttention gave for this batch, or null. It changes no result either.
  const void* plan = nullptr;
};

// Causal grouped-query attention (GQA). All types are equal. Rows of K and V that none of a
// sequence's queries sees may hold anything, and so may the table's entry for a KV block of such
// rows. A value that is not finite may reach the sequence's other queries too.
struct AttentionArgs {
  Matrix q;  // [tokens, heads * head_dim]
  Matrix k;  // [any, kv_heads * head_dim], as is v
  Matrix v;
  int head_dim = 0;
  float scale = 0;  // positive
  AttentionBatch batch;
  Matrix out;
  float* log_sum_exp = nullptr;  // out: [tokens, heads], or null; it takes in the sink
  int window = 0;  // A query sees so many keys, its own included; 0 is all. It excludes a plan.
  const float* sinks = nullptr;  // [heads], or null: a scaled score that has no value

  LS_HOST_DEVICE int FirstKey(int position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }
};

struct Penalty {
  int32_t row = 0;
  int32_t token = 0;
  float bias = -0.0f;  // Adding -0 changes no logit, not even the sign of a zero.
  float factor = 1;    // divides a positive logit and multiplies another; 0 bans the token
  float cost = 0;

  LS_HOST_DEVICE float Apply(float logit) const {
    if (factor == 0) return -kInfinity;
    const float biased = logit + bias;
    return (biased > 0 ? biased / factor : biased * factor) - cost;
  }
};

// Applies penalties to fp32 logits in place. No (row, token) stands twice.
struct PenalizeArgs {
  Matrix logits;
  const Penalty* penalties = nullptr;
  int count = 0;
};

struct SamplingRow {
  float temperature = 1;  // 0 is greedy
  int32_t top_k = 0;      // 0 is off
  float top_p = 1;        // in (0, 1]
  float min_p = 0;        // in [0, 1]
  uint64_t random = 0;    // uniform; it decides the sample

  LS_HOST_DEVICE bool truncates() const {
    return temperature != 0 && (top_k > 0 || top_p < 1 || min_p > 0);
  }
};

inline constexpr int32_t kNoToken = -1;

// Samples a token from each row, after top-k, top-p and min-p in that order. A row whose greatest
// logit over the temperature is not finite, or that holds a NaN, gives kNoToken.
struct SampleArgs {
  Matrix logits;
  const SamplingRow* rows = nullptr;
  int32_t* token_ids = nullptr;  // out: [logits.rows]
  // Out, or null: [logits.rows, KeptWords(logits.cols)]. Where a row truncates and gives a token,
  // bit t % 32 of word t / 32 says whether token t could have been sampled, and the logits of the
  // others become -inf in place. Other rows get zeros.
  uint32_t* kept = nullptr;
};

LS_HOST_DEVICE int KeptWords(int vocabulary) { return (vocabulary + 31) / 32; }

// out[i] = log_softmax(logits[i] / temperatures[i])[token_ids[i]], in fp32. kNoToken gives NaN.
struct LogProbsArgs {
  Matrix logits;
  const float* temperatures = nullptr;  // positive
  const int32_t* token_ids = nullptr;
  float* out = nullptr;
  // Also finds this many of each row's greatest logits, best first: at most logits.cols.
  int top = 0;
  int32_t* top_ids = nullptr;  // out: [logits.rows, top], as are their log-probs
  float* top_out = nullptr;
  // Out, or null: each token's place in that order, from 1. kNoToken gives 0.
  int32_t* ranks = nullptr;
};

// token_ids[i] = sampled[token_ids[i]] for i < count, with 0 for kNoToken. So a step can begin from
// tokens that the host has not seen yet.
struct FeedArgs {
  int count = 0;
  const int32_t* sampled = nullptr;
  int32_t* token_ids = nullptr;
};

// Adds a sublayer's result to `x` in place, by Add, and leaves the RmsNorm of the sum in `out`. The
// result is `dense`, the Combine of `routed`, or the Add of the first to the second.
struct AddNormArgs {
  Matrix x;
  Matrix dense;        // absent if it has no columns
  CombineArgs routed;  // absent if top_k is 0; its `out` is not used
  float multiplier = 1;
  const float* weight = nullptr;
  float epsilon = 0;
  Matrix out;
  bool high_precision = false;  // as in RmsNormArgs
};

// RmsNorm on each head of q and k, then Rope. q stays where it is, and k and v go to their rows of
// the cache. `k` and `k_fp32` may be overwritten.
struct PrepareQkvArgs {
  Matrix q;
  Matrix k;
  Matrix v;
  int head_dim = 0;
  const float* q_norm = nullptr;  // both null: no norm
  const float* k_norm = nullptr;
  float epsilon = 0;
  bool high_precision = false;  // as in RmsNormArgs
  // If this has columns, which needs the norms, k stays here in fp32 until it has been rotated in
  // fp32.
  Matrix k_fp32;
  int rotary_dim = 0;
  const int32_t* positions = nullptr;
  const float* table = nullptr;
  bool rope_fp32 = false;
  Matrix k_cache;
  Matrix v_cache;
  const int32_t* cache_rows = nullptr;  // as CopyRowsArgs::to_rows
};

// A dense MatMul, then PrepareQkv. The one's `out` begins with the other's q, k and v, side by
// side.
struct ProjectQkvArgs {
  MatMulArgs projection;
  PrepareQkvArgs prepare;
};

// RouterLogits, then Route, then Dispatch. Each takes the results of the one before.
struct FusedRouterArgs {
  RouterLogitsArgs logits;
  RouteArgs route;
  DispatchArgs dispatch;  // to all of the experts; absent if num_experts is 0
};

// The list of ops, from which every backend's declarations and forwarding are made. The op Name
// takes a NameArgs. Each backend must define all of these, or it does not link.
#define LS_FOR_EACH_PLAIN_OP(OP) \
  OP(Embed)                      \
  OP(CopyRows)                   \
  OP(Scale)                      \
  OP(Add)                        \
  OP(RmsNorm)                    \
  OP(GatedNorm)                  \
  OP(SigmoidGate)                \
  OP(LayerNorm)                  \
  OP(Rope)                       \
  OP(MatMul)                     \
  OP(SwiGlu)                     \
  OP(GatedMatMul)                \
  OP(MergeLora)                  \
  OP(Attention)                  \
  OP(CausalConv)                 \
  OP(DeltaRule)                  \
  OP(Pool)                       \
  OP(Select)                     \
  OP(SparseAttention)            \
  OP(ReadStreams)                \
  OP(WriteStreams)               \
  OP(RouterLogits)               \
  OP(Route)                      \
  OP(Dispatch)                   \
  OP(LookUp)                     \
  OP(Combine)                    \
  OP(Penalize)                   \
  OP(Sample)                     \
  OP(LogProbs)                   \
  OP(Feed)

// fused_ops.cc defines these by the plain ops. A backend that pays for each launch fuses them, and
// keeps every rounding point.
#define LS_FOR_EACH_FUSED_OP(OP) \
  OP(AddNorm)                    \
  OP(PrepareQkv)                 \
  OP(ProjectQkv)                 \
  OP(FusedRouter)                \
  OP(JoinColumns)                \
  OP(BlockMatMul)

#define LS_FOR_EACH_OP(OP) LS_FOR_EACH_PLAIN_OP(OP) LS_FOR_EACH_FUSED_OP(OP)

// One thread at a time calls these. They take effect in order, perhaps after the call returns.
class Ops {
 public:
  virtual ~Ops() = default;

#define LS_DECLARE(Name) virtual void Name(const Name##Args& args) = 0;
  LS_FOR_EACH_PLAIN_OP(LS_DECLARE)
#undef LS_DECLARE
#define LS_DECLARE(Name) virtual void Name(const Name##Args& args);
  LS_FOR_EACH_FUSED_OP(LS_DECLARE)
#undef LS_DECLARE

  // A sublayer's result, as AddNormArgs describes it. It is `dense` itself, or lies in `room`.
  Matrix SublayerResult(const Matrix& dense, CombineArgs routed, const Matrix& room);
};

}  // namespace lockstep
