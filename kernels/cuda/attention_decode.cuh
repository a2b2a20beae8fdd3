// How a block attends for one sequence with one query. attention_bf16.cu states the order and the
// rounding.
//
// The block's rows are the sequence's heads for one KV head. Those are too few to give each warp
// its own, so the warps divide a tile's keys for the scores and the probabilities, exchange those,
// and divide the channels for the values.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/decode_plan.h"
#include "kernels/cuda/paged_tile.cuh"

namespace lockstep::cuda::decode {

inline constexpr int kWarps = kTileThreads / kWarpSize;
static_assert(kKeyTile == 16 * kWarps, "a warp scores one block of keys");
static_assert(kDecodeHeads == 16, "a sequence has one tile of rows");

struct Params {
  AttentionArgs args;
  int group;  // heads / kv_heads
  int blocks_per_item;
  SpanResults results;

  static Params Of(const Stream& stream, const AttentionArgs& args) {
    const int heads = args.q.cols / args.head_dim;
    const int kv_heads = args.k.cols / args.head_dim;
    return {args, heads / kv_heads, BlocksPerItem(heads, kv_heads),
            SpanResults::In(stream.workspace(), heads, SlotDim(args.head_dim))};
  }

  // Calls launch.operator()<kDim, kHalves>(). kHalves is how many halves of a fragment's 16 rows
  // a sequence's heads reach into.
  template <typename Launch>
  void Dispatch(Launch launch) const {
    const auto with_dim = [&]<int kDim>() {
      if (group <= 8) return launch.template operator()<kDim, 1>();
      launch.template operator()<kDim, 2>();
    };
    if (args.head_dim <= 64) return with_dim.template operator()<64>();
    if (args.head_dim <= kUsualHeadDim) return with_dim.template operator()<kUsualHeadDim>();
    with_dim.template operator()<kMaxHeadDim>();
  }
};

// The query heads that a block takes of each sequence.
struct Heads {
  int kv_head;
  int first;
  int count;

  // `block` counts among those of an item.
  static __device__ __forceinline__ Heads Of(const Params& params, int block) {
    const int head_tiles = CeilDiv(params.group, kDecodeHeads);
    const int kv_head = block / head_tiles;
    const int in_group = block % head_tiles * kDecodeHeads;
    return {kv_head, kv_head * params.group + in_group, min(params.group - in_group, kDecodeHeads)};
  }
};

__device__ __forceinline__ void Prefetch(const AttentionArgs& args, int kv_head,
                                         const TileRows& rows) {
  CacheHead(args.k, kv_head, args.head_dim).Prefetch(rows);
  CacheHead(args.v, kv_head, args.head_dim).Prefetch(rows);
}

// Leaves a row's span in its slot or, if the member has none, finishes the row. `span` has the
// channels from `first_col` on, and `softmax` is that of the whole row.
template <int kFragments>
__device__ __forceinline__ void StoreRow(const Params& params, DecodeMember member, int head,
                                         int first_key, const SpanFragments<kFragments>& span,
                                         int half, const Softmax& softmax, int first_col) {
  if (member.first_slot == kNoSlot) {
    // Merging a first span into an empty total would change nothing but the sign of a zero.
    return span.StoreOutput(half, softmax, params.args, params.results.heads, member.token, head,
                            first_col);
  }
  const SpanResult result = params.results.At(member.first_slot + first_key / kKeySpan, head);
  if (first_col + FragmentCol() == 0) *result.softmax = softmax;
#pragma unroll
  for (int n = 0; n < kFragments; ++n) span.Store(half, n, result.numerators + first_col + 8 * n);
}

template <int kDim>
struct SequenceShared {
  static constexpr int kStages = kDim <= kUsualHeadDim ? 2 : 1;

  SharedTile<kDecodeHeads, kDim / 8> q;
  KeyTile<kDim> k[kStages];
  KeyTile<kDim> v[kStages];
  Quad probabilities[2][kWarps][kWarpSize];  // by half: a lane's four of a warp's keys
  Quad maxima[kDecodeHeads];                 // of each warp's scores
  RowTable<kRunTiles> rows;
};

// A warp's part of all the rows: 16 of a tile's keys, and a quarter of the channels. Every warp
// follows the whole softmax for itself.
template <int kDim, int kHalves>
class WarpPart {
 public:
  __device__ __forceinline__ WarpPart(SequenceShared<kDim>& shared, float scale)
      : shared_(shared), scale_(scale) {}

  __device__ __forceinline__ void LoadQueries() {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) shared_.q.LoadA(q_[step], 0, step);
  }

  // Publishes each row's greatest score.
  __device__ __forceinline__ void Score(const KeyRange& tile, KeyTile<kDim>& keys) {
    float scores[2][4] = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t k[4];
      keys.LoadB(k, Warp(), step);
      Mma(scores[0], q_[step], k[0], k[1]);
      Mma(scores[1], q_[step], k[2], k[3]);
    }
    const uint32_t seen =
        (KeysBelow(tile.end - tile.first) & ~KeysBelow(tile.unseen)) >> (kQuad * Warp());
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float max = -kInfinity;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        scores_[half][i] = (seen >> i & 1) != 0 ? scores[i / 2][2 * half + i % 2] : -kInfinity;
        max = fmaxf(max, scores_[half][i]);
      }
      max = MaxOverFourLanes(max);
      if (FragmentCol() == 0) shared_.maxima[FragmentRow(half)][Warp()] = max;
    }
  }

  // Moves each row to its new maximum, and publishes the probabilities of the warp's keys.
  __device__ __forceinline__ void Exponentiate() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Quad maxima = shared_.maxima[FragmentRow(half)];
      const float max = fmaxf(fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])),
                              span_.softmax[half].max);
      Quad p;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) p[i] = Relative(scores_[half][i], max, scale_);
      shared_.probabilities[half][Warp()][Lane()] = p;
      span_.Rescale(half, max, scale_);
    }
  }

  __device__ __forceinline__ void AddValues(KeyTile<kDim>& values) {
    uint32_t p[kKeyTile / 16][4] = {};
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const Quad four = shared_.probabilities[half][step][Lane()];
        span_.TakeProbabilities(half, 2 * step, four[0], four[1], p);
        span_.TakeProbabilities(half, 2 * step + 1, four[2], four[3], p);
      }
#pragma unroll
      for (int n = 0; n < kFragments / 2; ++n) {
        uint32_t v[4];
        values.LoadBTransposed(v, step, Warp() * kFragments / 2 + n);
        Mma(span_.numerators[2 * n], p[step], v[0], v[1]);
        Mma(span_.numerators[2 * n + 1], p[step], v[2], v[3]);
      }
    }
  }

  // If the tile begins a span, and is not the first of `keys`, merges the span before it.
  __device__ __forceinline__ void Enter(const KeyRange& tile, const KeyRange& keys) {
    if (tile.first % kKeySpan == 0 && tile.first > keys.first) totals_.Absorb(span_, scale_);
  }

  __device__ __forceinline__ void Store(const Params& params, const DecodeMember& member,
                                        const Heads& heads, const KeyRange& keys) {
    const bool walked = (keys.end - 1) / kKeySpan > keys.first / kKeySpan;
    if (walked) {
      totals_.Absorb(span_, scale_);
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) {
        span_.numerators[i / 4][i % 4] = totals_.numerators[i / 4][i % 4];
      }
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Softmax softmax = walked ? totals_.softmax[half] : span_.softmax[half].OverFourLanes();
      if (FragmentRow(half) >= heads.count) continue;
      StoreRow(params, member, heads.first + FragmentRow(half), keys.first, span_, half, softmax,
               8 * kFragments * Warp());
    }
  }

 private:
  static constexpr int kFragments = kDim / 8 / kWarps;

  SequenceShared<kDim>& shared_;
  const float scale_;
  uint32_t q_[kDim / 16][4] = {};
  Quad scores_[kHalves] = {};
  SpanFragments<kFragments> span_;
  SpanTotals<kFragments> totals_;
};

// Attends to all of `keys`, a run of tiles at a time. It waits for the earlier kernels once it has
// looked up the first run, so a kernel whose batch has no plan must wait before this. Meanwhile the
// first `prefetch_tiles` come into L2.
template <int kDim, int kHalves>
__device__ __forceinline__ void AttendAlone(const Params& params, const DecodeMember& member,
                                            const Heads& heads, const KeyRange& keys,
                                            int prefetch_tiles, SequenceShared<kDim>& shared) {
  const AttentionArgs& args = params.args;
  const int kv_head = heads.kv_head;
  WarpPart<kDim, kHalves> warp(shared, args.scale);
  for (KeyRange run = keys; !run.empty(); run = run.After(kRunTiles), prefetch_tiles = 0) {
    const int tiles = min(CeilDiv(run.end - run.first, kKeyTile), kRunTiles);
    const auto start = [&](int tile, const TileRows& rows, KeyTile<kDim>& to, const Matrix& cache) {
      if (tile < tiles) CacheHead(cache, kv_head, args.head_dim).Start</*kOnce=*/true>(to, rows);
    };
    const auto rows_of = [&](int tile) { return shared.rows.Mine(tile % kRunTiles); };
    const TileRows found = shared.rows.LookUp(args.batch, TileInRun(), run.After(TileInRun()));
    if (TileInRun() < prefetch_tiles) Prefetch(args, kv_head, found);
    const TileRows first = rows_of(0);
    TileRows next = rows_of(1);
    AwaitEarlierKernels();
    StartQuery(shared.q, 0, args, member.token, heads.first + RowInPass(),
               RowInPass() < heads.count);
    start(0, first, shared.k[0], args.k);
    CommitCopies();
    start(0, first, shared.v[0], args.v);
    if constexpr (SequenceShared<kDim>::kStages == 2) start(1, next, shared.k[1], args.k);
    CommitCopies();
    WaitForCopies<1>();
    __syncthreads();
    warp.LoadQueries();
    warp.Score(run, shared.k[0]);

    // With two stages, keys are copied two tiles ahead and values one. With one, a tile's values
    // and the next one's keys are in flight together.
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      constexpr bool kTwoStages = SequenceShared<kDim>::kStages == 2;
      const int stage = kTwoStages ? tile % 2 : 0;
      const int other = kTwoStages ? stage ^ 1 : 0;
      const TileRows after_next = rows_of(tile + 2);
      warp.Enter(run.After(tile), keys);
      __syncthreads();
      if constexpr (kTwoStages) {
        start(tile + 1, next, shared.v[other], args.v);
        start(tile + 2, after_next, shared.k[stage], args.k);
      } else {
        start(tile + 1, next, shared.k[0], args.k);
      }
      CommitCopies();
      warp.Exponentiate();
      WaitForCopies<1>();
      __syncthreads();
      warp.AddValues(shared.v[stage]);
      if constexpr (!kTwoStages) {
        WaitForCopies<0>();
        __syncthreads();
        start(tile + 1, next, shared.v[0], args.v);
        CommitCopies();
      }
      // With no branch before it, this overlaps the chains of mma for the values. The scores after
      // a run's last tile are not used.
      warp.Score(run.After(tile + 1), shared.k[other]);
      next = after_next;
    }
  }
  warp.Store(params, member, heads, keys);
}

}  // namespace lockstep::cuda::decode
