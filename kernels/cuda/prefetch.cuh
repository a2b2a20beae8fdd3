// A kernel that starts early brings its weights into L2 while it waits for its input.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

// How many bytes each block of a launch should ask for, of each of `count` arrays of `bytes`. The
// blocks of a grid that is several waves long would ask too late. And each load of the kernel
// before waits behind these requests, so they take an eighth of L2 at most.
inline int BytesToPrefetch(const Stream& stream, const LaunchShape& shape, int64_t bytes,
                           int count = 1) {
  constexpr int kBlocksPerMultiprocessor = 4;
  constexpr int kChunkBytes = 16;
  const DeviceInfo& gpu = stream.gpu().Info();
  const int64_t blocks = int64_t{shape.blocks} * shape.blocks_y;
  if (!stream.StartsEarly(shape) || blocks == 0 ||
      blocks > int64_t{kBlocksPerMultiprocessor} * gpu.multiprocessors) {
    return 0;
  }
  const int64_t share = std::min(bytes, gpu.l2_bytes / 8 / count) / blocks;
  return static_cast<int>(share / kChunkBytes * kChunkBytes);
}

__device__ __forceinline__ void PrefetchByGrid(const void* data, int block_bytes) {
  if (block_bytes == 0 || Thread() != 0) return;
  const int64_t block = blockIdx.y * gridDim.x + blockIdx.x;
  Prefetch(static_cast<const char*>(data) + block * block_bytes, block_bytes);
}

}  // namespace lockstep::cuda
