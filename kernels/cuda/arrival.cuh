// How the last of several blocks to finish takes over their results, which saves a launch.
#pragma once

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

// One thread counts its block at one of the workspace's counters, which the last of `blocks` blocks
// leaves at zero. Counting releases a block's writes and acquires the others', so a barrier must
// come before this, and another before anyone reads those.
__device__ __forceinline__ bool CountArrival(uint32_t* counter, uint32_t blocks) {
  return blocks == 1 || CountAndWrap(counter, blocks - 1) == blocks - 1;
}

// The same for a whole block. If it is the last, it sees all that the others wrote.
__device__ __forceinline__ bool ArrivesLast(uint32_t* counter, uint32_t blocks,
                                            uint32_t* shared_flag) {
  __syncthreads();
  if (Thread() == 0) *shared_flag = CountArrival(counter, blocks) ? 1 : 0;
  __syncthreads();
  return *shared_flag != 0;
}

}  // namespace lockstep::cuda
