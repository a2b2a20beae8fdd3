// Checks what kernels/hyper_connection_ops.h leaves to the caller.

#include <algorithm>

#include "capi/call.h"

namespace lockstep::capi {
namespace {

// `one` is shaped as a stream of x. The coefficients may be the read gates alone if `reads`.
void RequireStreams(Call& call, const Matrix& x, const Matrix& one, const Matrix& coefficients,
                    const HyperConnectionRule& rule, bool reads) {
  const bool counted = rule.streams >= 1 && rule.streams <= kMaxStreams;
  call.Require(counted, absl::StrCat("there must be from 1 to ", kMaxStreams, " streams"));
  call.Require(
      x.dtype == one.dtype && x.rows == one.rows && x.cols == int64_t{rule.streams} * one.cols,
      "the streams do not fit the sublayer's matrix");
  call.Require(counted && coefficients.dtype == DType::kF32 && coefficients.rows == x.rows &&
                   (coefficients.cols == rule.coefficients() ||
                    (reads && coefficients.cols == rule.streams)),
               "the coefficients must be fp32, and fit the streams");
}

}  // namespace

extern "C" {

int lockstep_read_streams(lockstep_device* device, lockstep_matrix x, lockstep_matrix coefficients,
                          const float* scale, const float* base, float norm_epsilon,
                          lockstep_stream_rule rule, lockstep_matrix out) {
  Call call(device, "read_streams");
  const ReadStreamsArgs args{.x = call.Activation(x),
                             .coefficients = call.Logits(coefficients),
                             .scale = scale,
                             .base = base,
                             .norm_epsilon = norm_epsilon,
                             .rule = {rule.streams, rule.sinkhorn_rounds, rule.epsilon},
                             .out = call.Activation(out)};
  RequireStreams(call, args.x, args.out, args.coefficients, args.rule, /*reads=*/true);
  call.Require(scale != nullptr && base != nullptr, "it needs a scale and a base");
  call.Require(rule.sinkhorn_rounds > 0, "sinkhorn_rounds must be positive");
  return call.Run(&Ops::ReadStreams, args);
}

int lockstep_write_streams(lockstep_device* device, lockstep_matrix x, lockstep_matrix delta,
                           lockstep_matrix coefficients) {
  Call call(device, "write_streams");
  const WriteStreamsArgs args{call.Activation(x), call.Activation(delta),
                              call.Logits(coefficients)};
  RequireStreams(call, args.x, args.delta, args.coefficients,
                 {.streams = x.cols / std::max(delta.cols, 1)}, /*reads=*/false);
  return call.Run(&Ops::WriteStreams, args);
}

}  // extern "C"
}  // namespace lockstep::capi
