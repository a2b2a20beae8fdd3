// The 16 x 16 tile of bf16 GEMMs. Without split-K, only a tile this narrow spreads a few thousand
// outputs over every SM. gemm_bf16.cu states the order and the rounding.
//
// Its time is that of one warp's chain of mma, so that warp does nothing else, and four other warps
// fill shared memory.
#pragma once

#include "kernels/cuda/gemm.cuh"

namespace lockstep::cuda {

struct NarrowTile {
  static constexpr int kRows = 16;
  static constexpr int kCols = 16;
  static constexpr int kThreads = kTileThreads + kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = 3;
  static constexpr int kChunks = 32;  // of a row, in a slice
  static constexpr int kSteps = kChunks / 2;
  static constexpr int kStages = 4;

  // Padding instead of a swizzle leaves every step's address to an immediate offset.
  struct Stage {
    Chunk x[kRows][kChunks + 1];
    Chunk weight[kCols][kChunks + 1];
  };
  union Shared {
    Stage stages[kStages];
    GemmSums<kRows, kCols> sums;
  };
};

// A GemmLoader of one pass, in fewer instructions.
class NarrowLoader {
 public:
  __device__ __forceinline__ NarrowLoader(const Gemm& gemm, const OutputTile& tile)
      : left_(gemm.weight.cols / kChunkElements - ChunkInLine()) {
    const bool is_up = gemm.gated() && RowInPass() >= kGateRun;
    const int col = tile.first_col + RowInPass() - (is_up ? kGateRun : 0);
    has_weight_ = col < gemm.weight.rows;
    weight_ = static_cast<const Chunk*>(is_up ? gemm.up.GroupData(tile.group)
                                              : gemm.weight.GroupData(tile.group)) +
              int64_t{col} * (gemm.weight.cols / kChunkElements) + ChunkInLine();

    has_x_ = RowInPass() < tile.rows;
    int row = tile.first_row + min(RowInPass(), tile.rows - 1);
    if (gemm.groups.sources != nullptr) row = gemm.groups.sources[row];
    x_ = static_cast<const Chunk*>(gemm.x.Address(row, DiagonalGroup() * gemm.diagonal.x_step)) +
         ChunkInLine();
  }

  // Commits one group of copies. It is empty beyond the last slice, so that waits count the same.
  __device__ __forceinline__ void StartNext(NarrowTile::Stage& stage) {
    if (left_ + ChunkInLine() > 0) {
#pragma unroll
      for (int line = 0; line < NarrowTile::kChunks; line += kLineChunks) {
        const int chunk = line + ChunkInLine();
        CopyAsyncOnce(&stage.weight[RowInPass()][chunk], weight_ + line,
                      has_weight_ && line < left_);
        CopyAsync(&stage.x[RowInPass()][chunk], x_ + line, has_x_ && line < left_);
      }
    }
    CommitCopies();
    weight_ += NarrowTile::kChunks;
    x_ += NarrowTile::kChunks;
    left_ -= NarrowTile::kChunks;
  }

 private:
  static constexpr int kChunkElements = sizeof(Chunk) / sizeof(Bf16);

  int left_;  // chunks from this thread's next one to the end of the row
  bool has_weight_, has_x_;
  const Chunk* weight_;
  const Chunk* x_;
};

// As MultiplyTile.
__device__ __forceinline__ void MultiplyTile(NarrowTile /*type*/, const Gemm& gemm,
                                             const OutputTile& tile) {
  using T = NarrowTile;
  auto& shared = *InRegister(SharedMemory<T::Shared>());
  NarrowLoader loader(gemm, tile);
  const bool loads = Thread() < kTileThreads;
  const int slices = CeilDiv(gemm.weight.cols, 16 * T::kSteps);
  const int lane = Lane();
  WarpSums<1, 1> sums;

  AwaitEarlierKernels();
  if (loads) {
#pragma unroll 1
    for (int slice = 0; slice < T::kStages - 1; ++slice) loader.StartNext(shared.stages[slice]);
  }
#pragma unroll 1
  for (int slice = 0; slice < slices; ++slice) {
    WaitForCopies<T::kStages - 2>();
    __syncthreads();
    if (loads) {
      loader.StartNext(shared.stages[(slice + T::kStages - 1) % T::kStages]);
      continue;
    }
    const T::Stage& stage = shared.stages[slice % T::kStages];
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      uint32_t a[4], b[4];
      LoadMatrices(a, &stage.x[lane % 16][2 * step + lane / 16]);
      LoadMatrices(b, &stage.weight[lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
      Mma(sums.c[0][0], a, b[0], b[1]);
      Mma(sums.c[0][1], a, b[2], b[3]);
    }
  }
  __syncwarp();  // The sums take the place of a stage that other lanes have read.
  if (!loads) sums.Store(shared.sums, 0, 0);
  __syncthreads();
  if (loads) StoreTile(gemm, tile, shared.sums);
}

}  // namespace lockstep::cuda
