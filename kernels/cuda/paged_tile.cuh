// Tiles of a sequence's keys and values, on their way from the paged KV cache to shared memory.
#pragma once

#include <climits>
#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/shared_tile.cuh"
#include "kernels/ops.h"

namespace lockstep::cuda {

// kDim is the head size, or more: the channels beyond the head are zeros.
template <int kDim>
using KeyTile = SharedTile<kKeyTile, kDim / 8>;

// The positions of a sequence from `first` on, up to a tile of them and short of `end`. The first
// `unseen` of them lie before a sliding window.
struct KeyRange {
  int first_block = 0;
  int first = 0;
  int end = 0;
  int unseen = 0;

  __device__ __forceinline__ bool empty() const { return first >= end; }
  __device__ __forceinline__ KeyRange After(int tiles) const {
    return {first_block, first + tiles * kKeyTile, end, tiles == 0 ? unseen : 0};
  }
};

// A block looks up this many tiles at once, and each thread has a part in one of them.
inline constexpr int kRunTiles = kTileThreads / kPassRows;

__device__ __forceinline__ int TileInRun() { return Lane() / (kWarpSize / kRunTiles); }

inline constexpr int kTilePasses = kKeyTile / kPassRows;

// The rows of the cache that one thread copies from. They are negative outside the tile's range.
struct alignas(16) TileRows {
  int in_pass[kTilePasses];
};

// Where the keys of several tiles lie in the cache, so that no copy waits for the block table. It
// is for shared memory. A warp looks up the rows that it copies, and needs no barrier.
template <int kTiles>
class RowTable {
 public:
  // A whole warp calls this. `range` is that of `tile`, which is TileInRun() in some run, and it
  // may be empty if a key comes before its end.
  __device__ __forceinline__ TileRows LookUp(const AttentionBatch& batch, int tile,
                                             const KeyRange& range) {
    constexpr int kWarpRows = kWarpSize / kRunTiles;
    const int row = Warp() * kWarpRows + Lane() % kWarpRows;
    TileRows rows;
#pragma unroll
    for (int pass = 0; pass < kTilePasses; ++pass) {
      const int wanted = range.first + pass * kPassRows + row;
      const int key = min(max(wanted, range.first + range.unseen), range.end - 1);
      const auto block =
          static_cast<int>(static_cast<uint32_t>(key) / static_cast<uint32_t>(batch.block_size));
      rows.in_pass[pass] = LoadEarly(batch.block_table + (range.first_block + block)) +
                           (key == wanted ? key - block * batch.block_size : INT_MIN);
    }
    __syncwarp();
    rows_[tile][row] = rows;
    __syncwarp();
    return rows;
  }

  __device__ __forceinline__ TileRows Mine(int tile) const { return rows_[tile][RowInPass()]; }

 private:
  TileRows rows_[kTiles][kPassRows];
};

// One KV head of the keys or of the values.
class CacheHead {
 public:
  __device__ __forceinline__ CacheHead(const Matrix& cache, int kv_head, int head_dim)
      : first_(static_cast<const Chunk*>(cache.data) + kv_head * (head_dim / 8)),
        row_bytes_(static_cast<int>(cache.stride * sizeof(Bf16))),
        chunks_(head_dim / 8) {}

  // Starts this thread's copies. Rows outside the range arrive as zeros: the cache may hold NaN
  // there, and 0 NaN is NaN. With kOnce they leave L2 first, which keeps the spans' results there.
  template <bool kOnce, int kChunks>
  __device__ __forceinline__ void Start(SharedTile<kKeyTile, kChunks>& tile,
                                        const TileRows& rows) const {
#pragma unroll
    for (int pass = 0; pass < kTilePasses; ++pass) {
      const int row = rows.in_pass[pass];
      tile.template CopyRow<kOnce>(pass, At(row, ChunkInLine()), row >= 0, chunks_);
    }
  }

  // Asks for whole rows to be brought into L2.
  __device__ __forceinline__ void Prefetch(const TileRows& rows) const {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; chunk += kLineChunks) {
#pragma unroll
      for (const int row : rows.in_pass) {
        if (row >= 0) PrefetchLine(At(row, chunk));
      }
    }
  }

 private:
  __device__ __forceinline__ const Chunk* At(int row, int chunk) const {
    return reinterpret_cast<const Chunk*>(reinterpret_cast<const char*>(first_ + chunk) +
                                          int64_t{row} * row_bytes_);
  }

  const Chunk* first_;
  int row_bytes_;
  int chunks_;
};

// Buffers that a block's tiles pass through in pieces: the first tile's keys, its values, the next
// tile's keys, and so on. start(buffer, tile, values) starts a piece's copies, if there is such a
// tile.
template <int kDim>
class TileRing {
 public:
  static constexpr int kBuffers = kDim <= kUsualHeadDim ? 3 : 2;
  using Buffers = KeyTile<kDim>[kBuffers];

  explicit __device__ __forceinline__ TileRing(Buffers& buffers) : buffers_(buffers) {}

  // Any copies that were started before this arrive with the first piece.
  template <typename Start>
  __device__ __forceinline__ void Fill(Start start) {
#pragma unroll
    for (int piece = 0; piece < kBuffers - 1; ++piece) {
      start(buffers_[piece], piece / 2, piece % 2 == 1);
      CommitCopies();
    }
  }

  // The whole block waits for the next piece, which is this one, and gives up the one before it.
  template <typename Start>
  __device__ __forceinline__ KeyTile<kDim>& Take(int tile, bool values, Start start) {
    WaitForCopies<kBuffers - 2>();
    __syncthreads();
    const int ahead = (values ? 1 : 0) + kBuffers - 1;
    start(buffers_[taken_], tile + ahead / 2, ahead % 2 == 1);
    CommitCopies();
    taken_ = taken_ + 1 == kBuffers ? 0 : taken_ + 1;
    return buffers_[taken_];
  }

 private:
  Buffers& buffers_;
  int taken_ = kBuffers - 1;
};

}  // namespace lockstep::cuda
