// One tile of a sequence's keys or values, on its way from the paged KV cache to shared memory.
#pragma once

#include <cstdint>

#include "kernels/cuda/shared_tile.cuh"
#include "kernels/ops.h"

namespace lockstep::cuda {

// The positions of a sequence from `first` on, up to a tile of them and short of `end`. The first
// `unseen` of them lie before a sliding window.
struct KeyRange {
  int first_block = 0;
  int first = 0;
  int end = 0;
  int unseen = 0;
};

class PagedTile {
 public:
  // Looks up this thread's rows. Nothing waits for the block table until Start.
  __device__ __forceinline__ PagedTile(const AttentionBatch& batch, const KeyRange& range)
      : keys_(range.end - range.first), unseen_(range.unseen) {
    if (keys_ <= 0) return;
    const auto block_size = static_cast<uint32_t>(batch.block_size);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto key =
          static_cast<uint32_t>(range.first + min(max(RowOf(pass), unseen_), keys_ - 1));
      kv_block_row_[pass] = batch.block_table[range.first_block + key / block_size];
      in_kv_block_[pass] = static_cast<int>(key % block_size);
    }
  }

  // Starts this thread's copies of one head, unless the range is empty. Rows outside the range
  // arrive as zeros: the cache may hold NaN there, and 0 NaN is NaN.
  template <int kChunks>
  __device__ __forceinline__ void Start(SharedTile<kKeyTile, kChunks>& tile, const Matrix& cache,
                                        int kv_head, int head_dim) const {
    if (keys_ <= 0) return;
    const Bf16* first =
        static_cast<const Bf16*>(cache.data) + (kv_head * head_dim + 8 * ChunkInLine());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t row = kv_block_row_[pass] + in_kv_block_[pass];
      tile.CopyRow(pass, reinterpret_cast<const Chunk*>(first + row * cache.stride),
                   RowOf(pass) >= unseen_ && RowOf(pass) < keys_, head_dim / 8);
    }
  }

 private:
  static constexpr int kPasses = kKeyTile / kPassRows;

  static __device__ __forceinline__ int RowOf(int pass) { return pass * kPassRows + RowInPass(); }

  int keys_;
  int unseen_;
  int kv_block_row_[kPasses] = {};
  int in_kv_block_[kPasses] = {};
};

}  // namespace lockstep::cuda
