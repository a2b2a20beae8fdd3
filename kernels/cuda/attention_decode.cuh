// How a block attends for sequences with one query. attention_bf16.cu states the order and the
// rounding.
//
// A block's rows are its members' heads for one KV head. A decode has too few rows to give each
// warp its own, so the warps divide a tile's keys for the scores and the probabilities, exchange
// those, and divide the channels for the values.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/decode_plan.h"
#include "kernels/cuda/paged_tile.cuh"

namespace lockstep::cuda::decode {

inline constexpr int kWarps = kTileThreads / kWarpSize;
static_assert(kKeyTile == 16 * kWarps, "a warp scores one block of keys");
static_assert(kDecodeHeads == 16, "an item with one member has one tile of rows");

struct Params {
  AttentionArgs args;
  int group;  // heads / kv_heads
  int blocks_per_item;
  SpanResults results;
  uint32_t* arrivals;  // [a sequence's first slot][block of an item]

  static Params Of(const Stream& stream, const AttentionArgs& args) {
    const int heads = args.q.cols / args.head_dim;
    const int kv_heads = args.k.cols / args.head_dim;
    return {args, heads / kv_heads, BlocksPerItem(heads, kv_heads),
            SpanResults::In(stream.workspace(), heads, SlotDim(args.head_dim)),
            stream.workspace().counters};
  }
};

// kDim is the head size, or more: the channels beyond the head are zeros.
template <int kDim, int kRows>
struct Shared {
  static constexpr int kStages = kDim <= kUsualHeadDim ? 2 : 1;

  SharedTile<kRows, kDim / 8> q;
  SharedTile<kKeyTile, kDim / 8> k[kStages];
  SharedTile<kKeyTile, kDim / 8> v[kStages];
  Quad probabilities[kRows / 16][kKeyTile / 8][kWarpSize];  // as C fragments
  Quad maxima[kRows];                                       // of each warp's scores
};

// An item, for some of the heads of one KV head.
struct Work {
  DecodeItem item;
  const DecodeMember* members;
  int block;  // among the item's
  int kv_head;
  int first_head;
  int heads;       // of each member
  int unseen = 0;  // keys of the first tile, which lie before a sliding window

  static __device__ __forceinline__ Work Of(const Params& params, const DecodeItem& item,
                                            const DecodeMember* members, int block) {
    const int head_tiles = CeilDiv(params.group, kDecodeHeads);
    const int kv_head = block / head_tiles;
    const int in_group = block % head_tiles * kDecodeHeads;
    return {item,
            members,
            block,
            kv_head,
            kv_head * params.group + in_group,
            min(params.group - in_group, kDecodeHeads)};
  }

  __device__ __forceinline__ int rows() const { return item.members * heads; }
  __device__ __forceinline__ const DecodeMember& Member(int row) const {
    return members[row / heads];
  }
  __device__ __forceinline__ int Head(int row) const { return first_head + row % heads; }
};

// Walks an item's tiles of keys: the shared ones, and then each member's own.
class Tiles {
 public:
  explicit __device__ __forceinline__ Tiles(const Work& work)
      : work_(work),
        range_{work.members[0].first_block, work.item.first_key, work.item.shared_end,
               work.unseen} {
    SkipFinished();
  }

  __device__ __forceinline__ bool done() const { return range_.first >= range_.end; }
  __device__ __forceinline__ const KeyRange& range() const { return range_; }
  __device__ __forceinline__ void Next() {
    range_.first += kKeyTile;
    range_.unseen = 0;
    SkipFinished();
  }

  // Whether any of `count` rows from `first` on attends to this tile.
  __device__ __forceinline__ bool Serves(int first, int count = 1) const {
    const int begin = member_ < 0 ? 0 : member_ * work_.heads;
    const int end = member_ < 0 ? work_.rows() : begin + work_.heads;
    return first < end && first + count > begin;
  }

 private:
  __device__ __forceinline__ void SkipFinished() {
    while (done() && member_ + 1 < work_.item.members) {
      const DecodeMember& member = work_.members[++member_];
      range_ = {member.first_block, work_.item.shared_end, min(member.num_keys, work_.item.end_key),
                range_.unseen};
    }
  }

  const Work& work_;
  KeyRange range_;
  int member_ = -1;  // -1: the tile is shared
};

// A warp's part of all the rows: 16 of a tile's keys, and a quarter of the channels. Every warp
// follows the whole softmax for itself. A row that a tile does not serve keeps its state.
template <int kDim, int kRows>
class WarpPart {
 public:
  __device__ __forceinline__ WarpPart(const Params& params, const Work& work,
                                      Shared<kDim, kRows>& shared)
      : params_(params), work_(work), shared_(shared) {}

  // Publishes each row's greatest score.
  __device__ __forceinline__ void Score(const Tiles& tile, int stage) {
    uint32_t k[kDim / 16][4];
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) shared_.k[stage].LoadB(k[step], Warp(), step);
    const int keys = tile.range().end - tile.range().first - 16 * Warp() - FragmentCol();
    const int unseen =
        tile.range().unseen > 0 ? tile.range().unseen - 16 * Warp() - FragmentCol() : 0;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (!tile.Serves(16 * m, 16)) continue;
      float scores[2][4] = {};
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        uint32_t q[4];
        shared_.q.LoadA(q, m, step);
        Mma(scores[0], q, k[step][0], k[step][1]);
        Mma(scores[1], q, k[step][2], k[step][3]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float max = -kInfinity;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int n = j / 2;
          const int i = 2 * half + j % 2;
          const int key = 8 * n + j % 2;
          scores_[m][n][i] = key >= unseen && key < keys ? scores[n][i] : -kInfinity;
          max = fmaxf(max, scores_[m][n][i]);
        }
        max = MaxOverFourLanes(max);
        if (FragmentCol() == 0) shared_.maxima[Row(m, half)][Warp()] = max;
      }
    }
  }

  // Moves each row to its new maximum, and publishes the probabilities of the warp's keys.
  __device__ __forceinline__ void Exponentiate(const Tiles& tile) {
    const float scale = params_.args.scale;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (!tile.Serves(16 * m, 16)) continue;
      Quad p[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!tile.Serves(Row(m, half))) continue;
        const Quad maxima = shared_.maxima[Row(m, half)];
        float max = spans_[m].softmax[half].max;
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) max = fmaxf(max, maxima[warp]);
        spans_[m].Rescale(half, max, scale);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = 2 * half + j % 2;
          p[j / 2][i] = Relative(scores_[m][j / 2][i], max, scale);
        }
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) shared_.probabilities[m][2 * Warp() + n][Lane()] = p[n];
    }
  }

  __device__ __forceinline__ void AddValues(const Tiles& tile, int stage) {
    // Wide heads lack the registers to keep the values from one tile of rows to the next.
    constexpr bool kKeepsValues = kDim <= kUsualHeadDim;
    uint32_t v[kKeyTile / 16][kFragments / 2][4];
    const auto load = [&](int step) {
#pragma unroll
      for (int n = 0; n < kFragments / 2; ++n) {
        shared_.v[stage].LoadBTransposed(v[step][n], step, Warp() * kFragments / 2 + n);
      }
    };
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
      if constexpr (kKeepsValues) load(step);
    }
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (!tile.Serves(16 * m, 16)) continue;
      SpanFragments<kFragments> span = spans_[m];
      uint32_t p[kKeyTile / 16][4];
#pragma unroll
      for (int n = 0; n < kKeyTile / 8; ++n) {
        const Quad fragment = shared_.probabilities[m][n][Lane()];
        span.TakeProbabilities(0, n, fragment[0], fragment[1], p);
        span.TakeProbabilities(1, n, fragment[2], fragment[3], p);
      }
#pragma unroll
      for (int step = 0; step < kKeyTile / 16; ++step) {
        if constexpr (!kKeepsValues) load(step);
#pragma unroll
        for (int n = 0; n < kFragments / 2; ++n) {
          Mma(span.numerators[2 * n], p[step], v[step][n][0], v[step][n][1]);
          Mma(span.numerators[2 * n + 1], p[step], v[step][n][2], v[step][n][3]);
        }
      }
      // A probability of 0 would not keep another member's infinite value out of a row.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (tile.Serves(Row(m, half))) spans_[m].CopyRow(half, span);
      }
    }
  }

  // For a member whose spans this block walks: if the tile begins one, merges the one before into
  // the totals.
  __device__ __forceinline__ void Enter(const Tiles& tile) {
    const int key = tile.range().first;
    if (key % kKeySpan == 0 && key > work_.item.first_key) {
      totals_.Absorb(spans_[0], params_.args.scale);
    }
  }

  // Leaves each row's span in its slot or, if it has none, finishes the row.
  __device__ __forceinline__ void Store() {
    const AttentionArgs& args = params_.args;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (16 * m >= work_.rows()) continue;
      const SpanFragments<kFragments> span = spans_[m];
      SpanTotals<kFragments> totals = m == 0 ? totals_ : SpanTotals<kFragments>{};
      totals.Absorb(spans_[m], args.scale);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Softmax softmax = span.softmax[half].OverFourLanes();
        if (Row(m, half) >= work_.rows()) continue;
        const DecodeMember& member = work_.Member(Row(m, half));
        const int head = work_.Head(Row(m, half));
        if (member.first_slot == kNoSlot) {
          StoreOutput(totals, half, member.token, head);
          continue;
        }
        const SpanResult result =
            params_.results.At(member.first_slot + work_.item.first_key / kKeySpan, head);
        if (Warp() == 0 && FragmentCol() == 0) *result.softmax = softmax;
#pragma unroll
        for (int n = 0; n < kFragments; ++n) span.Store(half, n, result.numerators + Col(n));
      }
    }
  }

 private:
  static constexpr int kRowTiles = kRows / 16;
  static constexpr int kFragments = kDim / 8 / kWarps;

  static __device__ __forceinline__ int Row(int m, int half) { return 16 * m + FragmentRow(half); }
  // The first of the eight channels of fragment n.
  static __device__ __forceinline__ int Col(int n) { return 8 * (Warp() * kFragments + n); }

  __device__ __forceinline__ void StoreOutput(const SpanTotals<kFragments>& totals, int half,
                                              int token, int head) const {
    const AttentionArgs& args = params_.args;
    const Softmax softmax = totals.softmax[half].WithSink(args, head);
    auto* out = static_cast<uint32_t*>(args.out.Address(token, head * args.head_dim));
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      if (Col(n) < args.head_dim) {
        out[(Col(n) + FragmentCol()) / 2] = totals.Outputs(half, n, softmax);
      }
    }
    if (Warp() == 0 && FragmentCol() == 0) {
      softmax.StoreLogSumExp(args, params_.results.heads, token, head);
    }
  }

  const Params& params_;
  const Work& work_;
  Shared<kDim, kRows>& shared_;
  float scores_[kRowTiles][2][4] = {};
  SpanFragments<kFragments> spans_[kRowTiles];
  SpanTotals<kFragments> totals_;
};

template <int kDim, int kRows>
__device__ __forceinline__ void StartQueries(const AttentionArgs& args, const Work& work,
                                             Shared<kDim, kRows>& shared) {
  for (int pass = 0; pass * kPassRows < work.rows(); ++pass) {
    const int row = pass * kPassRows + RowInPass();
    const int token = work.Member(min(row, work.rows() - 1)).token;
    const auto* q =
        static_cast<const Chunk*>(args.q.Address(token, work.Head(row) * args.head_dim));
    shared.q.CopyRow(pass, q + ChunkInLine(), row < work.rows(), args.head_dim / 8);
  }
}

// Keys are copied two tiles ahead and values one. KV blocks are looked up a tile before that.
template <int kDim, int kRows>
__device__ __forceinline__ void AttendInTwoStages(const Params& params, const Work& work,
                                                  Shared<kDim, kRows>& shared) {
  const AttentionArgs& args = params.args;
  Tiles ahead(work);
  PagedTile keys(args.batch, ahead.range());
  PagedTile values(args.batch, {});
  const auto start = [&](int stage) {
    values.Start(shared.v[stage ^ 1], args.v, work.kv_head, args.head_dim);
    keys.Start(shared.k[stage], args.k, work.kv_head, args.head_dim);
    CommitCopies();
    ahead.Next();
    values = keys;
    keys = PagedTile(args.batch, ahead.range());
  };
  StartQueries(args, work, shared);
  start(0);
  start(1);
  WaitForCopies<1>();
  __syncthreads();

  WarpPart<kDim, kRows> warp(params, work, shared);
  int stage = 0;
  for (Tiles tile(work); !tile.done(); tile.Next(), stage ^= 1) {
    warp.Enter(tile);
    warp.Score(tile, stage);
    __syncthreads();
    start(stage);
    warp.Exponentiate(tile);
    WaitForCopies<1>();
    __syncthreads();
    warp.AddValues(tile, stage);
  }
  warp.Store();
}

// With room for one tile of each, a tile's values and the next one's keys are in flight together.
template <int kDim, int kRows>
__device__ __forceinline__ void AttendInOneStage(const Params& params, const Work& work,
                                                 Shared<kDim, kRows>& shared) {
  const AttentionArgs& args = params.args;
  Tiles ahead(work);
  PagedTile paged(args.batch, ahead.range());
  StartQueries(args, work, shared);
  paged.Start(shared.k[0], args.k, work.kv_head, args.head_dim);
  CommitCopies();

  WarpPart<kDim, kRows> warp(params, work, shared);
  for (Tiles tile(work); !tile.done(); tile.Next()) {
    WaitForCopies<0>();
    __syncthreads();
    paged.Start(shared.v[0], args.v, work.kv_head, args.head_dim);
    CommitCopies();
    ahead.Next();
    paged = PagedTile(args.batch, ahead.range());
    warp.Enter(tile);
    warp.Score(tile, 0);
    __syncthreads();
    paged.Start(shared.k[0], args.k, work.kv_head, args.head_dim);
    CommitCopies();
    warp.Exponentiate(tile);
    WaitForCopies<1>();
    __syncthreads();
    warp.AddValues(tile, 0);
  }
  warp.Store();
}

template <int kDim, int kRows>
__device__ __forceinline__ void Attend(const Params& params, const Work& work,
                                       Shared<kDim, kRows>& shared) {
  if constexpr (Shared<kDim, kRows>::kStages == 2) {
    AttendInTwoStages(params, work, shared);
  } else {
    AttendInOneStage(params, work, shared);
  }
}

}  // namespace lockstep::cuda::decode
