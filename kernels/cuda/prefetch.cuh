// A kernel that starts early brings its weights into L2 while it waits for its input.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

inline constexpr int kCacheLineBytes = 128;

// How many of the first lines of `bytes` of weights a launch should ask for. The blocks of a grid
// that is several waves long would ask too late, and the kernel before needs some of L2 itself.
inline int LinesToPrefetch(const Stream& stream, const LaunchShape& shape, int64_t bytes) {
  constexpr int kBlocksPerMultiprocessor = 4;
  const DeviceInfo& gpu = stream.gpu().Info();
  const int64_t blocks = int64_t{shape.blocks} * shape.blocks_y;
  if (!stream.overlaps() || blocks > kBlocksPerMultiprocessor * gpu.multiprocessors) return 0;
  return static_cast<int>(std::min<int64_t>(bytes, gpu.l2_bytes / 3) / kCacheLineBytes);
}

__device__ __forceinline__ void PrefetchByGrid(const void* data, int lines) {
  if (lines == 0) return;
  const auto block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  const auto threads = static_cast<int>(gridDim.x * gridDim.y * blockDim.x);
#pragma unroll 1
  for (int line = block * Threads() + Thread(); line < lines; line += threads) {
    PrefetchLine(static_cast<const char*>(data) + int64_t{line} * kCacheLineBytes);
  }
}

}  // namespace lockstep::cuda
