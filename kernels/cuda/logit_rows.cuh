// What the kernels that read whole rows of logits share.
//
// A row's exponentials keep one SM busy for tens of microseconds, so a few rows are each cut into
// parts, a block a part, with blockIdx.y for the part. Every block finds the whole row's maximum,
// which costs less than a second launch, and the last to finish takes over the parts' sums.
#pragma once

#include <algorithm>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {

inline constexpr int kMostParts = 16;

// `row_bytes` of the workspace hold the sums of one row's parts.
inline int PartsOfRow(const Stream& stream, const Matrix& logits, size_t row_bytes) {
  if (logits.rows == 0 || logits.rows * row_bytes > stream.workspace().bytes) return 1;
  const int most = std::min(kMostParts, CeilDiv(logits.cols, kSumChunk));
  return std::clamp(stream.multiprocessors() / logits.rows, 1, most);
}

__device__ __forceinline__ int Part() { return static_cast<int>(blockIdx.y); }
__device__ __forceinline__ int Parts() { return static_cast<int>(gridDim.y); }

// The block's maximum of a row, or a NaN if the row has one. `warp_maxima` is shared memory for one
// float a warp.
template <typename T>
__device__ __forceinline__ float RowMax(const T* row, int size, float* warp_maxima) {
  constexpr int kBatch = 8;
  const auto misplaced = static_cast<int>(reinterpret_cast<uintptr_t>(row) / sizeof(T) % kQuad);
  const int head = min((kQuad - misplaced) % kQuad, size);
  const int quads = (size - head) / kQuad;
  float max = -kInfinity;
  bool has_nan = false;
  const auto take = [&](float value) {
    max = fmaxf(max, value);
    has_nan |= std::isnan(value);
  };
  for (int first = Thread(); first < quads; first += kBatch * Threads()) {
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const Quad quad = LoadWholeQuad(row + head + kQuad * min(first + n * Threads(), quads - 1));
#pragma unroll
      for (int i = 0; i < kQuad; ++i) take(quad[i]);
    }
  }
  // The values before the first whole quad and after the last.
  if (Thread() < kQuad) {
    take(ToFloat(row[min(Thread(), size - 1)]));
    take(ToFloat(row[size - 1 - min(Thread(), size - 1)]));
  }

  const auto of_warp = [](float value, bool is_nan) {
    const float greatest = WarpMax(value);
    return __ballot_sync(kAllLanes, is_nan) != 0 ? NAN : greatest;
  };
  max = of_warp(max, has_nan);
  if (Lane() == 0) warp_maxima[Warp()] = max;
  __syncthreads();
  max = Lane() < Warps() ? warp_maxima[Lane()] : -kInfinity;
  return of_warp(max, IsNan(max));
}

}  // namespace lockstep::cuda
