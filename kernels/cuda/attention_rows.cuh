// What the prefill attention kernels share: finding a block's rows, and a warp's work on 16 of
// them. attention_bf16.cu states the order and the rounding.
//
// A sequence's rows are its (query, head) pairs for one KV head, so heads of any group size share
// the tiles of K and V. A block takes 64 rows, and a warp 16.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/paged_tile.cuh"

namespace lockstep::cuda::prefill {

inline constexpr int kWarpRows = 16;
inline constexpr int kBlockRows = kWarpRows * kTileThreads / kWarpSize;

struct Params {
  AttentionArgs args;
  int heads;
  int kv_heads;
  int group;  // heads / kv_heads
  int items;  // an upper bound on the tiles of rows

  static Params Of(const AttentionArgs& args) {
    const int heads = args.q.cols / args.head_dim;
    const int kv_heads = args.k.cols / args.head_dim;
    const int group = heads / kv_heads;
    // At worst, every sequence ends in a tile with one row.
    const int sequences = args.batch.num_sequences;
    return {args, heads, kv_heads, group,
            kv_heads * (sequences + (args.q.rows * group - sequences) / kBlockRows)};
  }
};

// The keys that some rows see. There are none if `last` is -1.
struct SeenKeys {
  int first;
  int last;

  __device__ __forceinline__ int first_tile() const { return first & -kKeyTile; }
  __device__ __forceinline__ bool Meets(int tile) const {
    return tile <= last && tile + kKeyTile > first;
  }
};

// One tile of rows. Its members count rows from the tile's first.
struct Work {
  AttentionSequence sequence;  // it has no queries if the block has no work
  int kv_head;
  int first_row;

  __device__ __forceinline__ int Token(const Params& params, int row) const {
    return sequence.first_query + (first_row + row) / params.group;
  }
  __device__ __forceinline__ int Head(const Params& params, int row) const {
    return kv_head * params.group + (first_row + row) % params.group;
  }
  __device__ __forceinline__ int Rows(const Params& params) const {
    return sequence.num_queries * params.group - first_row;
  }

  // By `count` rows from `row` on.
  __device__ __forceinline__ SeenKeys Seen(const Params& params, int row, int count) const {
    const int rows = Rows(params);
    if (row >= rows) return {0, -1};
    const int shift = sequence.num_keys - sequence.num_queries - sequence.first_query;
    return {params.args.FirstKey(shift + Token(params, row)),
            shift + Token(params, min(row + count, rows) - 1)};
  }

  __device__ __forceinline__ KeyRange FirstTile(const SeenKeys& seen) const {
    return {sequence.first_block, seen.first_tile(), seen.last + 1, seen.first - seen.first_tile()};
  }
  __device__ __forceinline__ KeyRange TileAfter(const SeenKeys& seen, int tile) const {
    return {sequence.first_block, tile + kKeyTile, seen.last + 1};
  }
};

__device__ __forceinline__ Work FindWork(const Params& params, int item) {
  const AttentionBatch& batch = params.args.batch;
  const auto tiles_of = [&](int index) {
    const int queries = batch.sequences[index].num_queries;
    return queries == 1 && HasDecodeKernel(params.args)
               ? 0
               : CeilDiv(queries * params.group, kBlockRows);
  };
  const Place place = FindItem(item / params.kv_heads, batch.num_sequences, tiles_of);
  if (place.owner < 0) return {};
  // Later rows see more keys, so they start first.
  return {batch.sequences[place.owner], item % params.kv_heads,
          (tiles_of(place.owner) - 1 - place.index) * kBlockRows};
}

// Each thread's numerators over finished spans. They are touched once a span, and registers are
// short.
template <int kDim>
struct Totals {
  Quad numerators[kDim / 8][kTileThreads];
};

template <int kDim>
using KeyTile = SharedTile<kKeyTile, kDim / 8>;
using Scores = float[kKeyTile / 8][4];

// Adds one k16 step along the head.
template <int kDim>
__device__ __forceinline__ void AddScores(Scores& scores, const uint32_t (&q)[4],
                                          KeyTile<kDim>& keys, int step) {
#pragma unroll
  for (int n = 0; n < kKeyTile / 16; ++n) {
    uint32_t k[4];
    keys.LoadB(k, n, step);
    Mma(scores[2 * n], q, k[0], k[1]);
    Mma(scores[2 * n + 1], q, k[2], k[3]);
  }
}

// A warp's 16 rows. kDim is the head size, or more: the channels beyond the head are zeros.
template <int kDim>
class WarpRows {
 public:
  __device__ __forceinline__ WarpRows(const Params& params, const Work& work)
      : params_(params), work_(work), seen_(work.Seen(params, Warp() * kWarpRows, kWarpRows)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) position_[half] = work.Seen(params, Row(half), 1).last;
  }

  // For other tiles the warp only loads.
  __device__ __forceinline__ bool Sees(int tile) const { return seen_.Meets(tile); }

  // As A fragments.
  __device__ __forceinline__ void LoadQueries(uint32_t (&q)[kDim / 16][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* pairs = Pairs(params_.args.q, half);
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        q[n / 2][n % 2 * 2 + half] = Exists(half, n) ? pairs[(8 * n + FragmentCol()) / 2] : 0;
      }
    }
  }

  // The rest of a tile's step, once it has been scored.
  __device__ __forceinline__ void Attend(Scores& scores, KeyTile<kDim>& values, int tile,
                                         Totals<kDim>& totals) {
    uint32_t p[kKeyTile / 16][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      span_.TakeScores(half, FirstKey(half) - tile, position_[half] - tile, params_.args.scale,
                       scores, p);
    }

#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kDim / 16; ++n) {
        uint32_t v[4];
        values.LoadBTransposed(v, step, n);
        Mma(span_.numerators[2 * n], p[step], v[0], v[1]);
        Mma(span_.numerators[2 * n + 1], p[step], v[2], v[3]);
      }
    }
    const int end = tile + kKeyTile;
    if (end % kKeySpan == 0 || end > seen_.last) MergeSpan(tile & -kKeySpan, totals);
  }

  __device__ __forceinline__ void StoreOutput(const Totals<kDim>& totals) const {
    const AttentionArgs& args = params_.args;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (position_[half] < 0) continue;
      const int head = work_.Head(params_, Row(half));
      const Softmax softmax = total_[half].WithSink(args, head);
      uint32_t* out = Pairs(args.out, half);
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        const Quad total = totals.numerators[n][Thread()];
        const uint32_t pair =
            PackBf16(softmax.Output(total[2 * half]), softmax.Output(total[2 * half + 1]));
        if (Exists(half, n)) out[(8 * n + FragmentCol()) / 2] = pair;
      }
      if (FragmentCol() == 0) {
        softmax.StoreLogSumExp(args, params_.heads, work_.Token(params_, Row(half)), head);
      }
    }
  }

 private:
  // Merges the span from `first_key` on into the totals, and starts a new one.
  __device__ __forceinline__ void MergeSpan(int first_key, Totals<kDim>& totals) {
    SpanWeights weights[2];
    span_.EndSpan(total_, params_.args.scale, weights);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A row whose window has not begun has just formed -inf minus -inf.
      if (FirstKey(half) < first_key + kKeySpan) continue;
      total_[half] = {};
      weights[half] = {};
    }
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      Quad total = first_key <= seen_.first ? Quad{} : totals.numerators[n][Thread()];
      span_.MoveInto(total, n, weights);
      totals.numerators[n][Thread()] = total;
    }
  }

  static __device__ __forceinline__ int Row(int half) {
    return Warp() * kWarpRows + FragmentRow(half);
  }
  __device__ __forceinline__ int FirstKey(int half) const {
    return params_.args.FirstKey(position_[half]);
  }
  // The row's head in q or in the output.
  __device__ __forceinline__ uint32_t* Pairs(const Matrix& matrix, int half) const {
    return static_cast<uint32_t*>(matrix.Address(
        work_.Token(params_, Row(half)), work_.Head(params_, Row(half)) * params_.args.head_dim));
  }
  // Whether the row exists, and has the channels from 8 n on.
  __device__ __forceinline__ bool Exists(int half, int n) const {
    return position_[half] >= 0 && 8 * n < params_.args.head_dim;
  }

  const Params& params_;
  const Work& work_;
  const SeenKeys seen_;
  int position_[2];  // -1 for a row beyond the sequence
  SpanFragments<kDim / 8> span_;
  Softmax total_[2];
};

}  // namespace lockstep::cuda::prefill
