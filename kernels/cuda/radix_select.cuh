// How a block finds a row's greatest values without sorting it.
//
// Every value has a distinct rank: its key, then its id reversed. What is kept is the ranks from
// some floor up, and a radix select finds that floor, by counts or by any other integer weights.
#pragma once

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

inline constexpr int kIdBits = 23;
inline constexpr int kMaxRanked = 1 << kIdBits;
inline constexpr int kRankBits = 32 + kIdBits;
inline constexpr int kDigitBits = 11;
inline constexpr int kBins = 1 << kDigitBits;
static_assert(kRankBits % kDigitBits == 0);

__device__ __forceinline__ uint64_t RankOf(int id, float value) {
  return uint64_t{OrderKey(value)} << kIdBits | static_cast<uint32_t>(kMaxRanked - 1 - id);
}

struct Bin {
  uint32_t low;
  uint32_t high;
  uint32_t count;

  // Shared memory adds 32 bits natively and 64 only by a retry loop, so this carries by hand.
  __device__ __forceinline__ void Add(uint64_t weight) {
    const auto addend = static_cast<uint32_t>(weight);
    const uint32_t carry = atomicAdd(&low, addend) + addend < addend;
    const uint32_t upper = static_cast<uint32_t>(weight >> 32) + carry;
    if (upper != 0) atomicAdd(&high, upper);
    atomicAdd(&count, 1u);
  }
  __device__ __forceinline__ uint64_t weight() const { return uint64_t{high} << 32 | low; }
};

// Where a point fell: in which bin or warp, and how far into its weight.
struct Hit {
  int index;
  bool settled;  // the bin is kept whole, so the lower digits do not matter
  uint64_t point;
};

struct SelectShared {
  uint64_t warp_sums[kMaxWarps];
  Hit hit;
  Bin bins[kBins];  // the greatest digit first
};

// A thread's stretch of the line on which the block's weights lie side by side.
struct Stretch {
  uint64_t warp_start;
  uint64_t start;
  uint64_t length;
  uint64_t total;  // of the line

  __device__ __forceinline__ bool Holds(uint64_t point) const { return point - start < length; }
};

// A barrier must lie between two calls.
__device__ __forceinline__ Stretch LayOut(SelectShared& shared, uint64_t length) {
  const uint64_t end_in_warp = InclusiveSum(length);
  if (Lane() == kWarpSize - 1) shared.warp_sums[Warp()] = end_in_warp;
  __syncthreads();
  const uint64_t of_warp = Lane() < Warps() ? shared.warp_sums[Lane()] : 0;
  const uint64_t warp_end = InclusiveSum(of_warp);
  const uint64_t warp_start = __shfl_sync(kAllLanes, warp_end - of_warp, Warp());
  const uint64_t total = __shfl_sync(kAllLanes, warp_end, kWarpSize - 1);
  return {warp_start, warp_start + end_in_warp - length, length, total};
}

template <typename T>
struct Row {
  const T* values;
  int size;

  template <typename Visit>
  __device__ __forceinline__ void ForEach(int first, int end, int step, Visit visit) const {
    cuda::ForEach<8>(values, first, end, step, visit);
  }
};

// Raises `floor` as far as leaves the ranks from it up a weight of needed(their weight now), which
// is at least 1. Values of weight 0 may fall on either side.
template <typename T, typename WeightOf, typename Needed>
__device__ __forceinline__ uint64_t RaiseFloor(SelectShared& shared, const Row<T>& row,
                                               uint64_t floor, WeightOf weight_of, Needed needed) {
  const int per_thread = CeilDiv(kBins, Threads());
  const int first_bin = min(Thread() * per_thread, kBins);
  const int end_bin = min(first_bin + per_thread, kBins);
  uint64_t prefix = 0;  // the digits found so far
  uint64_t point = 0;   // the last unit of weight that is needed, among the ranks with that prefix

  for (int shift = kRankBits - kDigitBits;; shift -= kDigitBits) {
    for (int bin = first_bin; bin < end_bin; ++bin) shared.bins[bin] = {};
    __syncthreads();
    row.ForEach(Thread(), row.size, Threads(), [&](int id, float value) {
      const uint64_t rank = RankOf(id, value);
      if (rank < floor || rank >> shift >> kDigitBits != prefix) return;
      const uint64_t weight = weight_of(value);
      if (weight != 0) shared.bins[~(rank >> shift) % kBins].Add(weight);
    });
    __syncthreads();

    uint64_t length = 0;
    for (int bin = first_bin; bin < end_bin; ++bin) length += shared.bins[bin].weight();
    const Stretch stretch = LayOut(shared, length);
    if (shift == kRankBits - kDigitBits) point = needed(stretch.total) - 1;
    if (stretch.Holds(point)) {
      int bin = first_bin;
      uint64_t rest = point - stretch.start;
      for (; rest >= shared.bins[bin].weight(); ++bin) rest -= shared.bins[bin].weight();
      shared.hit = {bin, shared.bins[bin].count == 1 || rest + 1 == shared.bins[bin].weight(),
                    rest};
    }
    __syncthreads();

    // Ranks are distinct, so the last digit settles it at the latest.
    const Hit hit = shared.hit;
    prefix = prefix * kBins + (kBins - 1 - hit.index);
    point = hit.point;
    if (hit.settled) return prefix << shift > floor ? prefix << shift : floor;
  }
}

// The floor that keeps exactly `top_k` values, of a row that has more.
template <typename T>
__device__ __forceinline__ uint64_t TopKFloor(SelectShared& shared, const Row<T>& row, int top_k) {
  return RaiseFloor(
      shared, row, 0, [](float) { return uint64_t{1}; },
      [&](uint64_t) { return static_cast<uint64_t>(top_k); });
}

}  // namespace lockstep::cuda
