// What the producer and the consumers of gemm_wgmma.cu share.
#pragma once

#include <cstdint>

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/hopper_ptx.cuh"

namespace lockstep::cuda::wgmma {

inline constexpr int kGroupWarps = 4;  // of a warpgroup
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kConsumers = 2;        // warpgroups
inline constexpr int kBoxes = 2;            // of weights, for each consumer
inline constexpr int kBox = 64;             // rows, which are the M of a wgmma, by a slice of K
inline constexpr int kRowUnit = kPassRows;  // a tile's N is a multiple of it
inline constexpr int kStages = 4;
inline constexpr int kChunkValues = sizeof(Chunk) / sizeof(Bf16);
static_assert(kWgmmaTile.cols == kConsumers * kBoxes * kBox && kGroupThreads == kTileThreads);

// A consumer's accumulators. In a gated GEMM its boxes are the same rows of the gate and of `up`.
using Sums = WgmmaSums[kBoxes];

// A consumer's weights in one stage. After a tile's last slice, its results pass through them.
union alignas(1024) WeightRoom {
  static constexpr int kCols = kBoxes * kBox;
  static constexpr int kBf16Rows = 64;
  static constexpr int kF32Rows = 32;

  Chunk boxes[kBoxes][kBox * kLineChunks];
  SharedTile<kBf16Rows, kCols / 8> rounded;
  float sums[kF32Rows][kCols];
};

struct Stage {
  WeightRoom weights[kConsumers];
  SharedTile<kWgmmaTile.rows, kLineChunks> x;
};

// The producer's first warps load, and its last is the scheduler.
inline constexpr int kLoadingWarps = 3;
inline constexpr int kGatherRows = kLoadingWarps * kWarpSize / kLineChunks;  // in one pass
inline constexpr int kGatherPasses = kWgmmaTile.rows / kGatherRows;

// What the scheduler hands to the loaders.
struct Job {
  // Where gathered rows start in x, in chunks as in GemmLoader, or kNoChunk.
  struct alignas(16) Starts {
    uint32_t by_pass[kGatherPasses];
  };

  OutputTile tile;
  Starts starts[kGatherRows];
};

struct Shared {
  Stage stages[kStages];
  OutputTile tiles[kStages];  // beside the first slice of each
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
  Job jobs[2];  // the one being loaded, and the next
  Mbarrier job_wanted;
  Mbarrier job_ready;
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

struct Params {
  TensorMap weight;
  TensorMap up;
  TensorMap x;  // unless it Gathers
  Gemm gemm;
  int slices;  // of K
  int weight_box_cols;
  int x_box_rows;
  int tile_units;  // the most that a tile has
  int col_tiles;
  bool stores_chunks;  // `out` is bf16, and all its chunks are whole and aligned
  uint32_t* counters;  // of the tiles that were taken, and of the blocks that have ended
};

// The outputs that one consumer computes for each row.
LS_HOST_DEVICE int ConsumerCols(const Gemm& gemm) { return gemm.gated() ? kBox : kBoxes * kBox; }

// TMA brings x only if a tile's rows are neighbours, and nothing but zeros follows their K.
LS_HOST_DEVICE bool Gathers(const Gemm& gemm) {
  return gemm.groups.sources != nullptr || gemm.diagonal.groups > 1;
}

// A value that all lanes have. Knowing that, the compiler keeps it out of the threads' registers.
__device__ __forceinline__ int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ OutputTile Uniform(const OutputTile& tile) {
  return {Uniform(tile.group), Uniform(tile.first_row), Uniform(tile.rows),
          Uniform(tile.first_col)};
}

// A place in the ring of stages.
class Turn {
 public:
  __device__ __forceinline__ int stage() const { return static_cast<int>(count_ % kStages); }
  __device__ __forceinline__ int previous_stage() const {
    return static_cast<int>((count_ - 1) % kStages);
  }
  __device__ __forceinline__ int parity() const { return static_cast<int>(count_ / kStages % 2); }
  __device__ __forceinline__ void Advance() { ++count_; }

 private:
  uint32_t count_ = 0;
};

__device__ __forceinline__ void ArriveAsWarp(Mbarrier& barrier) {
  if (Lane() == 0) Arrive(barrier);
}

}  // namespace lockstep::cuda::wgmma
