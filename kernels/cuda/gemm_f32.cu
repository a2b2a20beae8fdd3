// fp32 GEMMs, dense or grouped, plain or gated. They serve checks against other
// implementations, so there is one modest tile.
//
// Order: each output is one chain of fused multiply-adds from +0, upward from k = 0. It stops at K
//   exactly, since a product of zeros would turn a sum of -0 into +0.
// Rounding: that of fp32 alone.
// Free to vary: the tile, the order of the blocks, and a row's place.

#include "kernels/cuda/gemm.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRows = 32;
constexpr int kCols = 64;
constexpr int kChunks = 8;

// A thread has neighbouring rows, and columns so far apart that a warp's loads share no bank.
constexpr int kThreadRows = 4;
constexpr int kThreadCols = 4;
constexpr int kThreadsAcross = kCols / kThreadCols;
static_assert(kRows / kThreadRows * kThreadsAcross == kTileThreads);

using Stage = GemmStage<kRows, kCols, kChunks>;

struct Shared {
  Stage stages[2];
  GemmSums<kRows, kCols> sums;
};

__device__ __forceinline__ void MultiplyChunk(Stage& stage, int chunk, int row, int col,
                                              float (&sums)[kThreadRows][kThreadCols]) {
#pragma unroll
  for (int n = 0; n < kThreadCols; ++n) {
    const Quad weight = *reinterpret_cast<Quad*>(stage.weight.At(col + n * kThreadsAcross, chunk));
#pragma unroll
    for (int m = 0; m < kThreadRows; ++m) {
      const Quad x = *reinterpret_cast<Quad*>(stage.x.At(row + m, chunk));
#pragma unroll
      for (int k = 0; k < kQuad; ++k) sums[m][n] = fmaf(x[k], weight[k], sums[m][n]);
    }
  }
}

__global__ void __launch_bounds__(kTileThreads) GemmF32Kernel(GemmParams params) {
  const OutputTile tile = BeginTile<kRows, kCols>(params);
  if (tile.rows == 0) return;
  Shared& shared = *SharedMemory<Shared>();
  const GemmLoader<kRows, kCols, kChunks> loader(params.gemm, tile);
  const int row = Thread() / kThreadsAcross * kThreadRows;
  const int col = Thread() % kThreadsAcross;
  float sums[kThreadRows][kThreadCols] = {};

  loader.Start(shared.stages[0], 0);
  for (int slice = 0; slice < loader.slices(); ++slice) {
    WaitForCopies<0>();
    __syncthreads();
    loader.Start(shared.stages[(slice + 1) % 2], slice + 1);
    const int chunks = row < tile.rows ? min(kChunks, loader.row_chunks() - slice * kChunks) : 0;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      MultiplyChunk(shared.stages[slice % 2], chunk, row, col, sums);
    }
  }

#pragma unroll
  for (int m = 0; m < kThreadRows; ++m) {
#pragma unroll
    for (int n = 0; n < kThreadCols; ++n) {
      shared.sums.values[row + m][col + n * kThreadsAcross] = sums[m][n];
    }
  }
  __syncthreads();
  StoreTile(params.gemm, tile, shared.sums);
}

}  // namespace

void GemmF32(Stream& stream, const Gemm& gemm) {
  const auto [shape, params] = PlanGemm(stream, gemm, {kRows, kCols}, sizeof(Shared));
  stream.Launch("GemmF32", GemmF32Kernel, shape, params);
}

}  // namespace lockstep::cuda
