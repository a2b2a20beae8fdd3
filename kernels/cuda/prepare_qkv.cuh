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

  __device__ __forceinline__ void Normalize(const float* weight, float inverse, DType inner,
                                            DType out) {
    const LaneQuads weights(weight, dim_);
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      quads_[n] = Normalized(quads_[n], weights.quads_[n], inverse, inner);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) quads_[n][i] = RoundTo(out, quads_[n][i]);
    }
  }

  // `head` holds all of the head's channels, and `angles` is its position's row of the table.
  __device__ __forceinline__ void Rotate(const float* head, const float* angles, int rotary_dim,
                                         DType inner) {
    const int half = rotary_dim / 2;
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        // A channel beyond the rotation reads the last one's operands, so no load is behind a
        // branch.
        const int col = min(Col(n) + i, rotary_dim - 1);
        const bool low = col < half;
        const int pair = low ? col : col - half;
        const float own = RoundTo(inner, quads_[n][i] * RoundTo(inner, angles[pair]));
        const float other =
            RoundTo(inner, head[low ? col + half : pair] * RoundTo(inner, angles[half + pair]));
        if (col == Col(n) + i) quads_[n][i] = low ? own - other : own + other;
      }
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

// Whole warps call this, each eight lanes for one head of one token. The heads of q, k and v are
// numbered as if they lay side by side. Lanes whose head does not `exist` touch no global memory.
template <typename T, int kDim>
__device__ __forceinline__ void PrepareHead(const PrepareQkvArgs& args, int token, int head,
                                            bool exists, SharedHeads<kDim>& shared) {
  constexpr DType kType = sizeof(T) == sizeof(Bf16) ? DType::kBf16 : DType::kF32;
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

  const bool stays_fp32 = args.k_fp32.cols > 0 && !is_q;
  if (args.q_norm != nullptr) {
    const float inverse = InverseRms(quads.SumOfSquares(), args.head_dim, args.epsilon);
    if (!is_v) {
      quads.Normalize(is_q ? args.q_norm : args.k_norm, inverse,
                      args.high_precision ? DType::kF32 : kType, stays_fp32 ? DType::kF32 : kType);
    }
  }

  float* channels = shared.channels[Thread() / kHeadLanes];
  quads.Store(channels);
  __syncwarp();
  if (exists && !is_v && args.rotary_dim > 0) {
    quads.Rotate(channels, args.table + int64_t{position} * args.rotary_dim, args.rotary_dim,
                 args.rope_fp32 || stays_fp32 ? DType::kF32 : kType);
  }
  __syncwarp();

  void* to = is_q   ? from
             : is_v ? args.v_cache.Address(cache_row, v_col)
                    : args.k_cache.Address(cache_row, k_col);
  if (is_q || cache_row != kNoRow) quads.Store(static_cast<T*>(to));
}

}  // namespace lockstep::cuda
