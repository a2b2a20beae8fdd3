// Checks what kernels/recurrent_ops.h leaves to the caller, and calls the op.

#include <algorithm>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "capi/call.h"

namespace lockstep::capi {
namespace {

RecurrentBatch BatchOf(Call& call, const lockstep_recurrences& batch, int rows) {
  static_assert(sizeof(RecurrentSequence) == 4 * sizeof(int32_t) && kNoRow == -1);
  call.Require(batch.count >= 0 && batch.count <= rows && batch.max_tokens >= 0 &&
                   int64_t{batch.count} * batch.max_tokens >= rows,
               "the sequences cannot cover the rows");
  return {.sequences = reinterpret_cast<const RecurrentSequence*>(batch.sequences),
          .num_sequences = batch.count,
          .stores = batch.stores,
          .max_tokens = batch.max_tokens};
}

Matrix StatesOf(Call& call, const lockstep_recurrences& batch, DType dtype, int64_t width) {
  if (batch.states.rows == 0) {
    call.Require(batch.stores == nullptr, "stores need rows of states");
    return {};
  }
  const Matrix states = call.Activation(batch.states);
  call.Require(states.dtype == dtype && states.cols == width,
               absl::StrCat("a row of the states must be ", width, " values of ",
                            dtype == DType::kF32 ? "fp32" : "bf16"));
  return states;
}

}  // namespace

extern "C" {

int lockstep_causal_conv(lockstep_device* device, lockstep_matrix x, const float* weight,
                         int32_t taps, lockstep_recurrences batch, lockstep_matrix out) {
  Call call(device, "causal_conv");
  call.Require(weight != nullptr && taps >= 2 && taps <= kMaxConvTaps,
               absl::StrCat("it needs a weight of 2 to ", kMaxConvTaps, " taps"));
  const CausalConvArgs args{
      .x = call.Activation(x),
      .weight = weight,
      .taps = taps,
      .batch = BatchOf(call, batch, x.rows),
      .states = StatesOf(call, batch, call.Type(x.dtype), (int64_t{taps} - 1) * x.cols),
      .out = call.Activation(out)};
  call.RequireAlike(args.x, args.out);
  call.RequireVectors(weight, x.cols, x.cols);
  call.Require(x.data != out.data || x.rows == 0, "out cannot be x");
  return call.Run(&Ops::CausalConv, args);
}

int lockstep_delta_rule(lockstep_device* device, lockstep_matrix q, lockstep_matrix k,
                        lockstep_matrix v, lockstep_matrix b, lockstep_matrix a, const float* a_log,
                        const float* dt_bias, int32_t key_dim, lockstep_recurrences batch,
                        lockstep_matrix out) {
  Call call(device, "delta_rule");
  const DeltaRuleArgs args{.q = call.Activation(q),
                           .k = call.Activation(k),
                           .v = call.Activation(v),
                           .b = call.Logits(b),
                           .a = call.Logits(a),
                           .a_log = a_log,
                           .dt_bias = dt_bias,
                           .key_dim = key_dim,
                           .batch = BatchOf(call, batch, q.rows),
                           .states = StatesOf(call, batch, DType::kF32, int64_t{key_dim} * v.cols),
                           .out = call.Activation(out)};
  call.RequireAlike(args.q, args.k);
  call.RequireAlike(args.b, args.a);
  call.RequireAlike(args.v, args.out);
  call.Require(v.dtype == q.dtype && b.dtype == q.dtype && v.rows == q.rows && b.rows == q.rows,
               "v and b must have the type and rows of q");
  call.RequireHeads(args.k, key_dim);
  const int heads = std::max(b.cols, 1), key_heads = std::max(k.cols / std::max(key_dim, 1), 1);
  call.Require(v.cols % heads == 0 && heads % key_heads == 0,
               "b needs a column for each head of v, and a multiple of the heads of k");
  call.RequireHeads(args.v, v.cols / heads);
  call.RequireKernel(key_dim <= call.limits().max_state_dim, "keys", key_dim);
  call.Require(int64_t{key_dim} * v.cols <= INT32_MAX, "a state has 2^31 values or more");
  call.Require(a_log != nullptr && dt_bias != nullptr, "it needs a_log and dt_bias");
  return call.Run(&Ops::DeltaRule, args);
}

}  // extern "C"
}  // namespace lockstep::capi
