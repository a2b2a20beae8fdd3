// What the lanes of a warp do together. All 32 must call these, and all get the result.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.cuh"
#include "kernels/numerics.h"
#include "kernels/views.h"

namespace lockstep::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxWarps = 32;  // in a block
inline constexpr int kMaxThreads = kMaxWarps * kWarpSize;
inline constexpr uint32_t kAllLanes = 0xffffffffu;
static_assert(kSumLanes == kWarpSize);

// The threads of a block that gives each warp `per_warp` of `count` items, if it can.
constexpr int ThreadsFor(int count, int per_warp, int max_warps = kMaxWarps) {
  const int warps = CeilDiv(count, per_warp);
  return kWarpSize * (warps < 1 ? 1 : warps > max_warps ? max_warps : warps);
}

__device__ __forceinline__ int Thread() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int Threads() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ __forceinline__ int Warps() { return static_cast<int>(blockDim.x / kWarpSize); }

// NaNs are passed over.
__device__ __forceinline__ float WarpMax(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The butterfly of a warp sum. Addition commutes, so every lane ends with the same bits.
__device__ __forceinline__ float Butterfly(float sum) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}

// Completes a sum along a row of an mma fragment, which four neighbouring lanes hold.
__device__ __forceinline__ float SumOverFourLanes(float sum) {
  const float pair = sum + __shfl_xor_sync(kAllLanes, sum, 1);
  return pair + __shfl_xor_sync(kAllLanes, pair, 2);
}

// The same for its maximum. NaNs are passed over.
__device__ __forceinline__ float MaxOverFourLanes(float max) {
  const float pair = fmaxf(max, __shfl_xor_sync(kAllLanes, max, 1));
  return fmaxf(pair, __shfl_xor_sync(kAllLanes, pair, 2));
}

// Calls visit(i, values[i] as a float) for every `step`th i from `first`. kBatch loads are started
// before any is used, which the compiler will not do across a branch or an atomic in `visit`.
template <int kBatch, typename T, typename Visit>
__device__ __forceinline__ void ForEach(const T* values, int first, int end, int step,
                                        Visit visit) {
  for (int start = first; start < end; start += kBatch * step) {
    T batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[min(start + i * step, end - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (start + i * step < end) visit(start + i * step, ToFloat(batch[i]));
    }
  }
}

// One chunk of the warp sum of numerics.h. `add(value, partial)` adds that value's term.
template <int kBatch, typename T, typename AddTerm>
__device__ __forceinline__ float ChunkSum(const T* values, int count, int chunk, AddTerm add) {
  float sum = 0;
  ForEach<kBatch>(values, chunk * kSumChunk + Lane(), min(count, (chunk + 1) * kSumChunk),
                  kWarpSize, [&](int, float value) { sum = add(value, sum); });
  return Butterfly(sum);
}

// The same for a chunk that has all of its terms, without a test for each.
template <typename T, typename AddTerm>
__device__ __forceinline__ float WholeChunkSum(const T* chunk, AddTerm add) {
  T terms[kSumChunk / kWarpSize];
#pragma unroll
  for (int i = 0; i < kSumChunk / kWarpSize; ++i) terms[i] = chunk[i * kWarpSize + Lane()];
  float sum = 0;
#pragma unroll
  for (const T term : terms) sum = add(ToFloat(term), sum);
  return Butterfly(sum);
}

// For a few hundred values.
template <typename T, typename AddTerm>
__device__ __forceinline__ float WarpSum(const T* values, int count, AddTerm add) {
  float total = 0;
  for (int chunk = 0; chunk * kSumChunk < count; ++chunk) {
    total += ChunkSum<4>(values, count, chunk, add);
  }
  return total;
}

// Adds up sum_of(chunk) for the chunks of `count` terms, which a block's warps share. `sums` is
// shared memory for one float a chunk.
template <typename SumOf>
__device__ __forceinline__ float SumChunksByBlock(int count, float* sums, SumOf sum_of) {
  const int chunks = CeilDiv(count, kSumChunk);
  for (int chunk = Warp(); chunk < chunks; chunk += Warps()) {
    const float sum = sum_of(chunk);
    if (Lane() == 0) sums[chunk] = sum;
  }
  __syncthreads();
  float total = 0;
#pragma unroll 2
  for (int chunk = 0; chunk < chunks; ++chunk) total += sums[chunk];
  return total;
}

// WarpSum's bits from a whole block.
template <typename T, typename AddTerm>
__device__ __forceinline__ float WarpSumByBlock(const T* values, int count, float* sums,
                                                AddTerm add) {
  return SumChunksByBlock(count, sums, [&](int chunk) {
    return (chunk + 1) * kSumChunk <= count ? WholeChunkSum(values + chunk * kSumChunk, add)
                                            : ChunkSum<8>(values, count, chunk, add);
  });
}

// The sum of an integer over this lane and those below it.
template <typename T>
__device__ __forceinline__ T InclusiveSum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (Lane() >= distance) value += below;
  }
  return value;
}

// An entry of a top-k. The greater key wins, then the lower index. The default loses to any float.
struct Candidate {
  uint32_t key = 0;
  uint32_t index = 0xffffffffu;

  // Requires that indices come in ascending order.
  __device__ __forceinline__ void Consider(uint32_t other_key, int other_index) {
    if (other_key > key) *this = {other_key, static_cast<uint32_t>(other_index)};
  }
};

__device__ __forceinline__ Candidate WarpBest(Candidate mine) {
  const uint32_t key = __reduce_max_sync(kAllLanes, mine.key);
  return {key, __reduce_min_sync(kAllLanes, mine.key == key ? mine.index : Candidate{}.index)};
}

// The same for a whole block, through shared memory for one entry a warp. A barrier must lie
// between two calls that use the same memory.
__device__ __forceinline__ Candidate BlockBest(Candidate mine, Candidate* warp_best) {
  const Candidate best = WarpBest(mine);
  if (Lane() == 0) warp_best[Warp()] = best;
  __syncthreads();
  return WarpBest(Lane() < Warps() ? warp_best[Lane()] : Candidate{});
}

struct Place {
  int owner = -1;  // -1: the item lies beyond the last owner's
  int index = 0;   // among that owner's items
};

// Owners 0 to `owners` - 1 have `items_of(owner)` items each, numbered consecutively. Finds one.
// This is how a block finds its work from counts that never leave the device.
template <typename ItemsOf>
__device__ __forceinline__ Place FindItem(int item, int owners, ItemsOf items_of) {
  // Each lane takes a run of owners, so that all loads are in flight together.
  const int run = CeilDiv(owners, kWarpSize);
  const int first = min(Lane() * run, owners);
  const int end = min(first + run, owners);
  int items = 0;
  for (int owner = first; owner < end; ++owner) items += items_of(owner);

  Place place{first, item - (InclusiveSum(items) - items)};
  const bool mine = place.index >= 0 && place.index < items;
  while (mine && place.index >= items_of(place.owner)) place.index -= items_of(place.owner++);
  const int finder = __ffs(static_cast<int>(__ballot_sync(kAllLanes, mine))) - 1;
  if (finder < 0) return {};
  return {__shfl_sync(kAllLanes, place.owner, finder), __shfl_sync(kAllLanes, place.index, finder)};
}

}  // namespace lockstep::cuda
