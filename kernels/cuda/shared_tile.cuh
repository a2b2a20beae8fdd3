// A tile in shared memory: cp.async fills it, and ldmatrix reads it as mma fragments.
#pragma once

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

// What one cp.async moves, and one row of an ldmatrix: 8 bf16 or 4 fp32.
struct alignas(16) Chunk {
  uint32_t words[4];
};

// Tiles are filled by blocks of four warps. Eight threads copy a 128-byte line of a row, so the
// block covers 16 rows in a pass.
inline constexpr int kTileThreads = 128;
inline constexpr int kLineChunks = 8;
inline constexpr int kPassRows = kTileThreads / kLineChunks;

__device__ __forceinline__ int RowInPass() { return static_cast<int>(threadIdx.x / kLineChunks); }
__device__ __forceinline__ int ChunkInLine() { return static_cast<int>(threadIdx.x % kLineChunks); }

template <int kRows, int kChunks>
class SharedTile {
 public:
  static_assert(kRows % kPassRows == 0 && kChunks % kLineChunks == 0);

  // Chunks are permuted within a line by the row's low bits. So a line of one row, and a column of
  // eight rows, both touch every bank once.
  __device__ __forceinline__ Chunk* At(int row, int chunk) {
    return &chunks_[row * kChunks + ((chunk ^ row) & (kLineChunks - 1))] + (chunk & -kLineChunks);
  }

  // Starts this thread's share of a pass. `from` is its chunk in the first line of its row. Zeros
  // stand in for a row that does not exist, and for the chunks from `row_chunks` on.
  template <bool kOnce = false>
  __device__ __forceinline__ void CopyRow(int pass, const Chunk* from, bool exists,
                                          int row_chunks) {
#pragma unroll
    for (int line = 0; line < kChunks; line += kLineChunks) {
      Chunk* to = Below(pass, RowInPass(), ChunkInLine()) + line;
      const bool valid = exists && line + ChunkInLine() < row_chunks;
      kOnce ? CopyAsyncOnce(to, from + line, valid) : CopyAsync(to, from + line, valid);
    }
  }

  // The rest read the 16x16 block of bf16 at rows from 16 `down` and columns from 16 `across`.

  // Stored [m][k]: one A fragment.
  __device__ __forceinline__ void LoadA(uint32_t (&a)[4], int down, int across) {
    LoadMatrices(a, InBlock(down, across, Lane() % 16, Lane() / 16));
  }

  // Stored [n][k]: two B fragments, of eight n each.
  __device__ __forceinline__ void LoadB(uint32_t (&b)[4], int down, int across) {
    LoadMatrices(b, InBlock(down, across, Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2));
  }

  // Stored [k][n]: the same.
  __device__ __forceinline__ void LoadBTransposed(uint32_t (&b)[4], int down, int across) {
    LoadMatricesTransposed(b, InBlock(down, across, Lane() % 16, Lane() / 16));
  }

 private:
  // At(16 down + row, chunk), in a form that leaves `down` to an instruction's immediate offset.
  __device__ __forceinline__ Chunk* Below(int down, int row, int chunk) {
    return At(row, chunk) + 16 * down * kChunks;
  }

  // A chunk of a 16x16 block. The line goes to the immediate offset too, so that a lane needs four
  // addresses however wide the tile is. Given one flat index, nvcc keeps a register for each block.
  __device__ __forceinline__ Chunk* InBlock(int down, int across, int row, int chunk) {
    constexpr int kLineBlocks = kLineChunks / 2;
    auto* blocks = reinterpret_cast<Chunk(*)[16][kChunks / kLineChunks][kLineChunks]>(chunks_);
    return &blocks[down][row][across / kLineBlocks]
                  [((2 * across + chunk) ^ row) & (kLineChunks - 1)];
  }

  Chunk chunks_[kRows * kChunks];
};

// Where a lane's c[2 half] lies in a C fragment. c[2 half + 1] is one column further.
__device__ __forceinline__ int FragmentRow(int half) { return Lane() / 4 + 8 * half; }
__device__ __forceinline__ int FragmentCol() { return Lane() % 4 * 2; }

struct alignas(8) FloatPair {
  float first;
  float second;
};

}  // namespace lockstep::cuda
