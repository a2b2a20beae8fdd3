// What the attention kernels share: the merging of spans, the last step, and the partial results
// of spans that run in parallel.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

// The maximum is subtracted before scaling, so that equal scores give exactly 1.
__device__ __forceinline__ float Relative(float score, float max, float scale) {
  return Exp((score - max) * scale);
}

// Brings a sum over earlier spans and a sum over the next to one maximum, and adds them.
struct SpanWeights {
  float left;
  float right;

  __device__ __forceinline__ float Merge(float total, float span) const {
    return fmaf(total, left, span * right);
  }
};

// The softmax of one query and head, less its numerators.
struct Softmax {
  float max = -kInfinity;  // of the unscaled scores
  float denominator = 0;

  // Completes a span's denominator from the partial sums of four neighbouring lanes.
  __device__ __forceinline__ Softmax OverFourLanes() const {
    return {max, SumOverFourLanes(denominator)};
  }

  // Merges the next span in. The result does the same for each numerator.
  __device__ __forceinline__ SpanWeights Absorb(const Softmax& span, float scale) {
    const float both = fmaxf(max, span.max);
    const SpanWeights weights{Relative(max, both, scale), Relative(span.max, both, scale)};
    max = both;
    denominator = weights.Merge(denominator, span.denominator);
    return weights;
  }

  template <typename Args>
  __device__ __forceinline__ Softmax WithSink(const Args& args, int head) const {
    if (args.sinks == nullptr) return *this;
    return {max, denominator + Exp(fmaf(-max, args.scale, args.sinks[head]))};
  }

  // Adding +0 erases the sign of a zero, which masked keys may have changed.
  __device__ __forceinline__ float Output(float numerator) const {
    return fmaf(numerator, 1.0f / denominator, 0.0f);
  }

  __device__ __forceinline__ void StoreLogSumExp(const AttentionArgs& args, int heads, int token,
                                                 int head) const {
    if (args.log_sum_exp == nullptr) return;
    args.log_sum_exp[int64_t{token} * heads + head] = fmaf(max, args.scale, Log(denominator));
  }
};

struct SpanResult {
  Softmax* softmax;
  float* numerators;  // aligned to a pair
};

// Where spans that run in parallel leave their results: [slot][head].
struct SpanResults {
  float* data = nullptr;
  int heads = 0;
  int floats = 0;  // of one result
  int slots = 0;   // 0: nothing is split

  static_assert(sizeof(Softmax) == kSoftmaxFloats * sizeof(float));

  static SpanResults In(const Workspace& workspace, int heads, int value_dim) {
    return {static_cast<float*>(workspace.data), heads, kSoftmaxFloats + value_dim,
            SpanSlots(workspace, heads, value_dim)};
  }

  __device__ __forceinline__ SpanResult At(int64_t slot, int head) const {
    float* result = data + (slot * heads + head) * floats;
    return {reinterpret_cast<Softmax*>(result), result + kSoftmaxFloats};
  }

  // Merges a head's spans into `total`, left to right. Returns one channel's numerator.
  __device__ __forceinline__ float Merge(int64_t first_slot, int spans, int head, int channel,
                                         float scale, Softmax& total) const {
    float numerator = 0;
#pragma unroll 4
    for (int span = 0; span < spans; ++span) {
      const SpanResult result = At(first_slot + span, head);
      numerator = total.Absorb(*result.softmax, scale).Merge(numerator, result.numerators[channel]);
    }
    return numerator;
  }
};

}  // namespace lockstep::cuda
