// What the attention kernels share: the merging of spans, the last step, and the partial results
// of spans that run in parallel.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

// The maximum is subtracted before scaling, so that equal scores give exactly 1. Requires that the
// score is not above it, which spares Exp its test for overflow.
__device__ __forceinline__ float Relative(float score, float max, float scale) {
  const float exponent = (score - max) * scale;
  if (exponent > exp_constants::kHighest) __builtin_unreachable();
  return Exp(exponent);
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
struct alignas(8) Softmax {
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

// For a grid whose block i begins with work i, out of `works`. One thread calls this after each of
// its block's works, so the last caller knows itself, and leaves the counter at zero.
__device__ __forceinline__ int TakeFromQueue(uint32_t* counter, int works) {
  const auto blocks = static_cast<int>(gridDim.x);
  if (works <= blocks) return works;
  const auto taken = static_cast<int>(atomicAdd(counter, 1u));
  if (taken + 1 == works) *counter = 0;
  return blocks + taken;
}

struct SpanResult {
  Softmax* softmax;
  float* numerators;  // aligned to a quad
};

// Where spans that run in parallel leave their results. The softmaxes lie apart, so that numerators
// fill whole sectors of L2.
struct SpanResults {
  float* numerators = nullptr;   // [slot][head][value_dim]
  Softmax* softmaxes = nullptr;  // [slot][head]
  int heads = 0;
  int value_dim = 0;
  int slots = 0;  // 0: nothing is split

  static_assert(sizeof(Softmax) == kSoftmaxFloats * sizeof(float));

  static SpanResults In(const Workspace& workspace, int heads, int value_dim) {
    auto* numerators = static_cast<float*>(workspace.data);
    const int slots = SpanSlots(workspace, heads, value_dim);
    return {numerators, reinterpret_cast<Softmax*>(numerators + int64_t{slots} * heads * value_dim),
            heads, value_dim, slots};
  }

  __device__ __forceinline__ SpanResult At(int64_t slot, int head) const {
    const int64_t index = slot * heads + head;
    return {softmaxes + index, numerators + index * value_dim};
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
