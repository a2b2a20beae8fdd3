// The ops of hyper-connections, which keep several residual streams and mix them around every
// sublayer. The rules of ops.h hold.
#pragma once

#include "kernels/views.h"

namespace lockstep {

inline constexpr int kMaxStreams = 8;

struct HyperConnectionRule {
  int streams = 0;
  int sinkhorn_rounds = 0;  // one or more
  float epsilon = 0;        // added to gates and divisors

  // A token's coefficients: a read and a write gate for each stream, and a square matrix.
  LS_HOST_DEVICE int coefficients() const { return (2 + streams) * streams; }
};

// Turns logits into coefficients in place, and gives out = B(sum of read gate * stream).
//
// A logit is divided by the RMS of all its token's streams, and takes a scale and a base. Then a
// read gate is sigmoid + epsilon, a write gate is 2 sigmoid, and Sinkhorn's iteration makes the
// matrix doubly stochastic.
struct ReadStreamsArgs {
  Matrix x;  // [tokens, streams * out.cols], of the type of `out`
  // fp32: [tokens, rule.coefficients()], or [tokens, streams] for the read gates alone. Any stride.
  Matrix coefficients;
  const float* scale = nullptr;  // one for each of the three parts that is there
  const float* base = nullptr;   // [coefficients.cols]
  float norm_epsilon = 0;
  HyperConnectionRule rule;
  Matrix out;
};

// x_j = B(B(B(write gate_j) * delta) + B(sum over i of B(matrix_ij) * x_i)), in place. The streams
// and `delta` have one type.
struct WriteStreamsArgs {
  Matrix x;
  Matrix delta;
  Matrix coefficients;  // as ReadStreams left them
};

}  // namespace lockstep
