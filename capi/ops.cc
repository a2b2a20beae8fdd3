// Checks what kernels/ops.h leaves to the caller, and calls the op.

#include <algorithm>

#include "capi/call.h"

namespace lockstep::capi {
namespace {

bool IsValid(const lockstep_routing_rule& rule, int experts) {
  if (rule.top_k < 1 || rule.top_k > experts) return false;
  if (rule.scoring == LOCKSTEP_SOFTMAX || rule.scoring == LOCKSTEP_SQRT_SOFTPLUS) return true;
  return rule.scoring == LOCKSTEP_SIGMOID && rule.top_groups >= 1 &&
         rule.top_groups <= rule.num_groups && experts % rule.num_groups == 0 &&
         experts / rule.num_groups >= 2 &&
         rule.top_k <= experts / rule.num_groups * rule.top_groups;
}

int MatMul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight, const float* bias,
           RowGroups groups, lockstep_matrix out) {
  Call call(device, "matmul");
  call.Require(x.dtype == weight.dtype && (out.dtype == x.dtype || out.dtype == LOCKSTEP_F32),
               "x and the weight must have one type, and out that or fp32");
  call.Require(x.cols == weight.cols && out.cols == weight.rows,
               "the widths do not fit the weight");
  call.Require(groups.sources != nullptr || x.rows == out.rows, "x and out differ in rows");
  call.Require(groups.offsets != nullptr ? weight.groups > 0 : weight.groups == 1,
               "groups need offsets");
  return call.Run(&Ops::MatMul,
                  {call.Activation(x), call.Plain(weight), bias, groups, call.Logits(out)});
}

}  // namespace

extern "C" {

int lockstep_scale(lockstep_device* device, lockstep_matrix x, float multiplier, float divisor) {
  Call call(device, "scale");
  return call.Run(&Ops::Scale, {call.Logits(x), multiplier, divisor});
}

int lockstep_rms_norm(lockstep_device* device, lockstep_matrix x, const float* weight,
                      int32_t width, float epsilon, int32_t high_precision, lockstep_matrix out) {
  Call call(device, "rms_norm");
  const RmsNormArgs args{call.Activation(x),  weight, width, epsilon, high_precision != 0,
                         call.Activation(out)};
  call.RequireShape(args.x, args.out);
  call.RequireVectors(weight, width, width);
  call.Require(width > 0 && x.cols % width == 0, "the width does not divide the rows");
  call.Require(out.dtype == x.dtype || out.dtype == LOCKSTEP_F32, "out is bf16 and x is fp32");
  return call.Run(&Ops::RmsNorm, args);
}

int lockstep_gated_norm(lockstep_device* device, lockstep_matrix x, lockstep_matrix gate,
                        const float* weight, int32_t width, float epsilon, lockstep_matrix out) {
  Call call(device, "gated_norm");
  const GatedNormArgs args{.x = call.Activation(x),
                           .gate = call.Activation(gate),
                           .weight = weight,
                           .width = width,
                           .epsilon = epsilon,
                           .out = call.Activation(out)};
  call.RequireAlike(args.x, args.out);
  call.RequireAlike(args.gate, args.out);
  call.Require(weight != nullptr, "it needs a weight");
  call.RequireVectors(weight, width, width);
  call.Require(width > 0 && x.cols % width == 0, "the width does not divide the rows");
  return call.Run(&Ops::GatedNorm, args);
}

int lockstep_sigmoid_gate(lockstep_device* device, lockstep_matrix x, lockstep_matrix gate,
                          const float* weight, lockstep_matrix out) {
  Call call(device, "sigmoid_gate");
  const SigmoidGateArgs args{call.Activation(x), call.Activation(gate), weight,
                             call.Activation(out)};
  call.RequireAlike(args.x, args.out);
  call.RequireAlike(args.gate, args.out);
  call.RequireVectors(weight, gate.cols, gate.cols);
  return call.Run(&Ops::SigmoidGate, args);
}

int lockstep_layer_norm(lockstep_device* device, lockstep_matrix x, const float* weight,
                        const float* bias, float epsilon, lockstep_matrix out) {
  Call call(device, "layer_norm");
  const LayerNormArgs args{call.Activation(x), weight, bias, epsilon, call.Activation(out)};
  call.RequireAlike(args.x, args.out);
  call.Require(weight != nullptr && bias != nullptr, "it needs a weight and a bias");
  call.RequireVectors(weight, x.cols, x.cols);
  call.RequireVectors(bias, x.cols, x.cols);
  return call.Run(&Ops::LayerNorm, args);
}

int lockstep_rope(lockstep_device* device, lockstep_matrix x, int32_t head_dim, int32_t rotary_dim,
                  const int32_t* positions, const float* table, int32_t fp32,
                  lockstep_rope_form form, lockstep_matrix out) {
  Call call(device, "rope");
  const RopeArgs args{call.Activation(x),
                      head_dim,
                      rotary_dim,
                      positions,
                      table,
                      fp32 != 0,
                      call.Activation(out),
                      {form.first, form.adjacent != 0, form.narrow_table != 0, form.inverse != 0}};
  call.RequireShape(args.x, args.out);
  call.RequireHeads(args.x, head_dim);
  call.Require(rotary_dim > 0 && rotary_dim % 2 == 0 && form.first >= 0 &&
                   int64_t{form.first} + rotary_dim <= head_dim,
               "rotary_dim must be even, and within the head");
  call.Require(form.first % 2 == 0 || call.limits().width_multiple == 1,
               "this device needs the first rotated channel to be even");
  call.Require(out.dtype == x.dtype || x.dtype == LOCKSTEP_F32, "out is fp32, and x is not");
  return call.Run(&Ops::Rope, args);
}

int lockstep_matmul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight,
                    const float* bias, const int32_t* offsets, const int32_t* sources,
                    lockstep_matrix out) {
  return MatMul(device, x, weight, bias, {.offsets = offsets, .sources = sources}, out);
}

int lockstep_grouped_matmul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight,
                            const float* biases, const int32_t* offsets, const int32_t* sources,
                            lockstep_matrix out) {
  const int stride = biases != nullptr ? weight.rows : 0;
  return MatMul(device, x, weight, biases,
                {.offsets = offsets, .sources = sources, .bias_stride = stride}, out);
}

int lockstep_block_matmul(lockstep_device* device, lockstep_matrix x, lockstep_weight weight,
                          lockstep_matrix out) {
  Call call(device, "block_matmul");
  call.Require(x.dtype == weight.dtype && out.dtype == x.dtype && x.rows == out.rows,
               "x, the weight and out must have one type, and x and out as many rows");
  call.Require(weight.groups > 0 && x.cols == int64_t{weight.groups} * weight.cols &&
                   out.cols == int64_t{weight.groups} * weight.rows,
               "the widths do not fit the weight");
  call.RequireVectors(out.data, weight.rows, out.stride);
  return call.Run(&Ops::BlockMatMul, {call.Activation(x), weight.cols, call.Plain(weight),
                                      call.Activation(out), weight.rows});
}

int lockstep_merge_lora(lockstep_device* device, int32_t groups, lockstep_matrix weight,
                        lockstep_matrix up, lockstep_matrix down, float scale,
                        lockstep_matrix out) {
  Call call(device, "merge_lora");
  const MergeLoraArgs args{groups, call.Logits(weight), call.Logits(up), call.Logits(down),
                           scale,  call.Logits(out)};
  call.RequireShape(args.weight, args.out);
  call.Require(up.dtype == LOCKSTEP_F32 && down.dtype == LOCKSTEP_F32, "the factors must be fp32");
  call.Require(groups > 0 && weight.rows % groups == 0 && up.rows == weight.rows &&
                   down.rows == int64_t{groups} * up.cols && down.cols == weight.cols,
               "the factors do not fit the weight");
  return call.Run(&Ops::MergeLora, args);
}

int lockstep_swiglu(lockstep_device* device, lockstep_matrix gate, lockstep_matrix up, float limit,
                    lockstep_matrix out) {
  return lockstep_swiglu_as(device, LOCKSTEP_SWIGLU_SILU, gate, up, limit, out);
}

int lockstep_swiglu_as(lockstep_device* device, int32_t form, lockstep_matrix gate,
                       lockstep_matrix up, float limit, lockstep_matrix out) {
  static_assert(static_cast<int>(SwiGluForm::kSilu) == LOCKSTEP_SWIGLU_SILU &&
                static_cast<int>(SwiGluForm::kOai) == LOCKSTEP_SWIGLU_OAI);
  Call call(device, "swiglu");
  call.Require(form == LOCKSTEP_SWIGLU_SILU || form == LOCKSTEP_SWIGLU_OAI, "the form is unknown");
  const SwiGluArgs args{call.Activation(gate), call.Activation(up), call.Activation(out),
                        RoundTo(call.Type(out.dtype), limit), static_cast<SwiGluForm>(form)};
  call.Require(limit > 0, "the limit must be positive");
  call.RequireAlike(args.gate, args.out);
  call.RequireAlike(args.up, args.out);
  return call.Run(&Ops::SwiGlu, args);
}

// NOLINTBEGIN(readability-non-const-parameter): it misses what an initialiser list passes on.
int lockstep_attention(lockstep_device* device, lockstep_matrix q, lockstep_matrix k,
                       lockstep_matrix v, int32_t head_dim, float scale, lockstep_sequences batch,
                       lockstep_matrix out, float* log_sum_exp) {
  return lockstep_windowed_attention(device, q, k, v, head_dim, scale, /*window=*/0,
                                     /*sinks=*/nullptr, batch, out, log_sum_exp);
}

int lockstep_windowed_attention(lockstep_device* device, lockstep_matrix q, lockstep_matrix k,
                                lockstep_matrix v, int32_t head_dim, float scale, int32_t window,
                                const float* sinks, lockstep_sequences batch, lockstep_matrix out,
                                float* log_sum_exp) {
  static_assert(sizeof(AttentionSequence) == 4 * sizeof(int32_t));
  Call call(device, "attention");
  const AttentionArgs args{
      .q = call.Activation(q),
      .k = call.Activation(k),
      .v = call.Activation(v),
      .head_dim = head_dim,
      .scale = scale,
      .batch = {reinterpret_cast<const AttentionSequence*>(batch.sequences), batch.count,
                batch.first_keys, std::max(batch.max_keys, 1), batch.max_queries, batch.max_keys},
      .out = call.Activation(out),
      .log_sum_exp = log_sum_exp,
      .window = window,
      .sinks = sinks};
  call.RequireAlike(args.q, args.out);
  call.RequireAlike(args.k, args.v);
  call.RequireHeads(args.k, head_dim);
  const std::vector<int>& sizes = call.limits().head_dims;
  call.RequireKernel(sizes.empty() || std::ranges::count(sizes, head_dim) > 0, "heads", head_dim);
  call.Require(q.dtype == k.dtype && k.cols > 0 && q.cols % k.cols == 0,
               "q must have k's type, and a multiple of its heads");
  call.Require(scale > 0, "the scale must be positive");
  call.Require(window >= 0, "the window is negative");
  call.Require(window == 0 || int64_t{batch.count} * batch.max_queries >= q.rows,
               "the sequences have fewer queries than q has rows");
  return call.Run(&Ops::Attention, args);
}

int lockstep_gate(lockstep_device* device, lockstep_matrix x, const float* weight,
                  lockstep_matrix out) {
  return lockstep_biased_gate(device, x, weight, /*bias=*/nullptr, out);
}

int lockstep_biased_gate(lockstep_device* device, lockstep_matrix x, const float* weight,
                         const float* bias, lockstep_matrix out) {
  Call call(device, "gate");
  call.Require(x.rows == out.rows, "x and out differ in rows");
  call.RequireVectors(weight, x.cols, x.cols);
  return call.Run(&Ops::RouterLogits, {call.Activation(x), weight, call.Logits(out), bias});
}

int lockstep_route(lockstep_device* device, lockstep_matrix logits, const float* bias,
                   lockstep_routing_rule rule, int32_t weight_dtype, const int32_t* table,
                   const int32_t* token_ids, int32_t* expert_ids, float* weights) {
  Call call(device, "route");
  call.Require(IsValid(rule, logits.cols), "the rule does not fit the number of experts");
  call.Require(table == nullptr || (rule.scoring == LOCKSTEP_SQRT_SOFTPLUS && token_ids != nullptr),
               "a table needs token_ids, and scores of sqrt(softplus)");
  call.Require(
      rule.scoring == LOCKSTEP_SOFTMAX || bias != nullptr || table != nullptr || logits.rows == 0,
      "these scores need a bias");
  static_assert(static_cast<int>(Scoring::kSigmoid) == LOCKSTEP_SIGMOID &&
                static_cast<int>(Scoring::kSqrtSoftplus) == LOCKSTEP_SQRT_SOFTPLUS);
  const RoutingRule converted{static_cast<Scoring>(rule.scoring),
                              rule.top_k,
                              rule.normalize != 0,
                              rule.num_groups,
                              rule.top_groups,
                              rule.scale};
  return call.Run(&Ops::Route, {call.Logits(logits), bias, converted, call.Type(weight_dtype),
                                expert_ids, weights, table, token_ids});
}

int lockstep_dispatch(lockstep_device* device, const int32_t* expert_ids, int32_t tokens,
                      int32_t top_k, int32_t num_experts, int32_t* offsets, int32_t* sources,
                      int32_t* slot_rows) {
  Call call(device, "dispatch");
  call.Require(
      tokens >= 0 && top_k >= 1 && top_k <= num_experts && int64_t{tokens} * top_k <= INT32_MAX,
      "a size is out of range");
  return call.Run(&Ops::Dispatch,
                  {expert_ids, tokens, top_k, num_experts, offsets, sources, slot_rows});
}

int lockstep_combine(lockstep_device* device, lockstep_matrix rows, const int32_t* expert_ids,
                     const float* weights, const int32_t* slot_rows, int32_t top_k,
                     lockstep_matrix out) {
  Call call(device, "combine");
  call.Require(top_k >= 1 && rows.dtype == out.dtype && rows.cols == out.cols,
               "rows and out differ in type or width, or top_k is not positive");
  return call.Run(&Ops::Combine, {call.Activation(rows), expert_ids, weights, slot_rows, top_k,
                                  call.Activation(out)});
}

int lockstep_log_probs(lockstep_device* device, lockstep_matrix logits, const float* temperatures,
                       const int32_t* token_ids, float* out) {
  Call call(device, "log_probs");
  call.Require(logits.cols <= kMaxVocabulary, "the vocabulary is over 2^23");
  return call.Run(&Ops::LogProbs, {call.Logits(logits), temperatures, token_ids, out});
}
// NOLINTEND(readability-non-const-parameter)

}  // extern "C"
}  // namespace lockstep::capi
