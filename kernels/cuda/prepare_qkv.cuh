// What happens to a head of q, k or v between its projection and attention: the norm, the rotation
// and the write to the KV cache. prepare_qkv.cu states the order and the rounding.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/rms_norm.cuh"

namespace lockstep::cuda {

// Eight lanes have a head, so a block of four warps prepares 16 at once.
inline constexpr int kHeadLanes = kSumLanes / kQuad;
inline constexpr int kPrepareThreads = 4 * kWarpSize;
inline constexpr int kHeadsAtOnce = kPrepareThreads / kHeadLanes;

// The lanes of a head see one another's channels through this.
template <int kDim>
struct alignas(16) SharedHeads {
  float channels[kHeadsAtOnce][kDim];
};

LS_HOST_DEVICE int QkvHeads(const PrepareQkvArgs& args) {
  return (args.q.cols + args.k.cols + args.v.cols) / args.head_dim;
}

// A lane's part of a head: every eighth quad, which are the terms of four of a warp sum's lanes.
// kDim is the head size, or more.
template <int kDim>
class LaneQuads {
 public:
  template <typename T>
  __device__ __forceinline__ LaneQuads(const T* head, int dim) : dim_(dim) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) quads_[n] = Has(n) ? LoadWholeQuad(head + Col(n)) : Quad{};
  }

  // A warp sum. Its butterfly takes three steps between lanes, and the last two within a quad.
  __device__ __forceinline__ float SumOfSquares() const {
    Quad sums{};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int n = 0; n < kQuads; ++n) sums[i] = AddSquare()(quads_[n][i], sums[i]);
#pragma unroll
      for (int distance = kHeadLanes / 2; distance > 0; distance /= 2) {
        sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
      }
    }
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }

  __device__ __forceinline__ void Normalize(const LaneQuads& weights, float inverse, DType inner,
                                            DType out) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      quads_[n] = Rounded(out, Normalized(quads_[n], weights.quads_[n], inverse, inner));
    }
  }

  // These are channels of the rotation's first half, and `high` those of its second.
  __device__ __forceinline__ void Rotate(LaneQuads& high, const LaneQuads& cosines,
                                         const LaneQuads& sines, DType inner) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      const Quad cos = Rounded(inner, cosines.quads_[n]);
      const Quad sin = Rounded(inner, sines.quads_[n]);
      const Quad low = quads_[n];
      quads_[n] = Rounded(inner, low * cos) - Rounded(inner, high.quads_[n] * sin);
      high.quads_[n] = Rounded(inner, high.quads_[n] * cos) + Rounded(inner, low * sin);
    }
  }

  template <typename T>
  __device__ __forceinline__ void Store(T* head) const {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      if (Has(n)) StoreWholeQuad(head + Col(n), quads_[n]);
    }
  }

 private:
  static constexpr int kQuads = kDim / kSumLanes;

  static __device__ __forceinline__ int Col(int n) {
    return n * kSumLanes + Lane() % kHeadLanes * kQuad;
  }
  __device__ __forceinline__ bool Has(int n) const { return Col(n) < dim_; }

  int dim_;
  Quad quads_[kQuads];
};

// The same rotation in place, a pair at a time, for halves that are not whole quads.
__device__ __forceinline__ void RotatePairs(float* head, const float* angles, int half,
                                            DType inner) {
#pragma unroll 1
  for (int pair = Lane() % kHeadLanes; pair < half; pair += kHeadLanes) {
    const float cos = RoundTo(inner, angles[pair]);
    const float sin = RoundTo(inner, angles[half + pair]);
    const float low = head[pair];
    const float high = head[half + pair];
    head[pair] = RoundTo(inner, low * cos) - RoundTo(inner, high * sin);
    head[half + pair] = RoundTo(inner, high * cos) + RoundTo(inner, low * sin);
  }
}

// Whole warps call this, each eight lanes for one head of one token. The heads of q, k and v are
// numbered as if they lay side by side. Lanes whose head does not `exist` touch no global memory.
template <typename T, int kDim>
__device__ __forceinline__ void PrepareHead(const PrepareQkvArgs& args, int token, int head,
                                            bool exists, SharedHeads<kDim>& shared) {
  constexpr DType kType = kTypeOf<T>;
  const int q_col = head * args.head_dim;
  const int k_col = q_col - args.q.cols;
  const int v_col = k_col - args.k.cols;
  const bool is_q = k_col < 0;
  const bool is_v = v_col >= 0;
  void* from = is_q   ? args.q.Address(token, q_col)
               : is_v ? args.v.Address(token, v_col)
                      : args.k.Address(token, k_col);
  const int position = exists ? args.positions[token] : 0;
  const int cache_row = exists ? args.cache_rows[token] : kNoRow;
  LaneQuads<kDim> quads(static_cast<const T*>(from), exists ? args.head_dim : 0);
  // All loads start before any is used.
  const bool normalizes = exists && !is_v && args.q_norm != nullptr;
  const LaneQuads<kDim> weights(is_q ? args.q_norm : args.k_norm, normalizes ? args.head_dim : 0);
  const int half = exists && !is_v ? args.rotary_dim / 2 : 0;
  const int half_in_quads = half % kQuad == 0 ? half : 0;
  const float* angles = args.table + int64_t{position} * args.rotary_dim;
  const LaneQuads<kDim / 2> cosines(angles, half_in_quads);
  const LaneQuads<kDim / 2> sines(angles + half, half_in_quads);

  const bool stays_fp32 = args.k_fp32.cols > 0 && !is_q;
  if (args.q_norm != nullptr) {
    const float inverse = InverseRms(quads.SumOfSquares(), args.head_dim, args.epsilon);
    if (normalizes) {
      quads.Normalize(weights, inverse, args.high_precision ? DType::kF32 : kType,
                      stays_fp32 ? DType::kF32 : kType);
    }
  }

  float* channels = shared.channels[Thread() / kHeadLanes];
  quads.Store(channels);
  __syncwarp();
  const DType inner = args.rope_fp32 || stays_fp32 ? DType::kF32 : kType;
  if (half_in_quads > 0) {
    LaneQuads<kDim / 2> low(channels, half), high(channels + half, half);
    low.Rotate(high, cosines, sines, inner);
    low.Store(channels);
    high.Store(channels + half);
  } else {
    RotatePairs(channels, angles, half, inner);
  }
  __syncwarp();
  quads = LaneQuads<kDim>(channels, exists ? args.head_dim : 0);

  void* to = is_q   ? from
             : is_v ? args.v_cache.Address(cache_row, v_col)
                    : args.k_cache.Address(cache_row, k_col);
  if (is_q || cache_row != kNoRow) quads.Store(static_cast<T*>(to));
}

}  // namespace lockstep::cuda
