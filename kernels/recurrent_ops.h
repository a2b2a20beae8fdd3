// The ops of Gated DeltaNet, which carry a state from each token to the next. They go token by
// token, so a sequence may be cut into batches anywhere. The rules of ops.h hold, except that a row
// depends on the earlier rows of its sequence too.
#pragma once

#include <cstdint>

#include "kernels/views.h"

namespace lockstep {

struct RecurrentSequence {
  int32_t first_token = 0;  // The sequences cover the batch's rows in order, with no gaps.
  int32_t tokens = 0;       // 0 only at the end, where a CUDA graph has room for more
  int32_t start = kNoRow;   // the row of the states that it starts from; kNoRow is all zeros
  // Sequences of one wave may run at once. One that starts from a row that another stores comes
  // after it in the batch, and has a higher wave.
  int32_t wave = 0;
};

// No row of the states is stored twice. A sequence may store to its own `start`, provided that no
// other sequence reads what was there.
struct RecurrentBatch {
  const RecurrentSequence* sequences = nullptr;
  int num_sequences = 0;
  // [tokens], or null: the row that takes the state after each token, or kNoRow.
  const int32_t* stores = nullptr;
  int waves = 1;       // exceeds every sequence's wave
  int max_tokens = 0;  // of a sequence, or more; it sizes the work and never changes a result
};

inline constexpr int kMaxConvTaps = 8;

// A depthwise causal convolution: out = B(silu(B(sum))). The sum is a chain of fp32 fused
// multiply-adds from +0, over a channel's last `taps` inputs, the oldest first. All types are
// equal.
struct CausalConvArgs {
  Matrix x;
  const float* weight = nullptr;  // [x.cols, taps]
  int taps = 0;                   // from 2 to kMaxConvTaps
  RecurrentBatch batch;
  Matrix states;  // A row is the last taps - 1 rows of x, the oldest first.
  Matrix out;
};

inline constexpr float kL2NormEpsilon = 1e-6f;

// The gated delta rule. Each value head has an fp32 state S of [key_dim, value_dim], and shares a
// key head with its neighbours. For each token, in fp32, with every sum a warp sum of fused
// multiply-adds:
//
//   k = k * (1 / sqrt(sum(k^2) + kL2NormEpsilon)), and likewise q, which is then / sqrt(key_dim)
//   S = S * DeltaDecay(a, a_log, dt_bias)
//   e = (v - S^T k) * B(sigmoid(b))
//   S = fma(k, e^T, S)
//   out = B(S^T q)
//
// All types but that of the states are equal.
struct DeltaRuleArgs {
  Matrix q;  // [tokens, key heads * key_dim], as is k
  Matrix k;
  Matrix v;  // [tokens, value heads * value_dim], as is `out`
  Matrix b;  // [tokens, value heads], as is `a`; ShapeLimits and alignment do not apply to them
  Matrix a;
  const float* a_log = nullptr;  // [value heads], as is the next
  const float* dt_bias = nullptr;
  int key_dim = 0;
  RecurrentBatch batch;
  Matrix states;  // fp32; a row is [value heads, key_dim, value_dim]
  Matrix out;

  LS_HOST_DEVICE int key_heads() const { return k.cols / key_dim; }
  LS_HOST_DEVICE int value_heads() const { return b.cols; }
  LS_HOST_DEVICE int value_dim() const { return v.cols / b.cols; }
};

LS_HOST_DEVICE float DeltaDecay(float a, float a_log, float dt_bias) {
  return Exp(-Exp(a_log) * Softplus(a + dt_bias));
}

}  // namespace lockstep
