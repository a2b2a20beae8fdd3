// How a block attends to one span for several sequences that share its first keys, and have one
// query each. attention_bf16.cu states the order and the rounding.
//
// The block's rows are its members' heads for one KV head, and a warp takes 16 of them as in
// prefill. A member's own tiles keep only its warp busy, which is still faster than they arrive.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention_decode.cuh"

namespace lockstep::cuda::decode {

// One of a group's tiles of keys.
struct alignas(16) GroupTile {
  int keys;       // from the tile's first on
  int first_row;  // of those that attend to it
  int end_row;

  // Whether any of `count` rows from `first` on does.
  __device__ __forceinline__ bool Serves(int first, int count = 1) const {
    return first < end_row && first + count > first_row;
  }
};

template <int kDim>
struct GroupShared {
  SharedTile<DecodeRows(kDim), kDim / 8> q;
  typename TileRing<kDim>::Buffers ring;
  RowTable<kMaxGroupTiles> rows;
  GroupTile tiles[kMaxGroupTiles];
};

// An item, for some of the heads of one KV head.
struct Group {
  DecodeItem item;
  const DecodeMember* members;
  Heads heads;

  __device__ __forceinline__ int rows() const { return item.members * heads.count; }
  __device__ __forceinline__ DecodeMember MemberAt(int index) const {
    DecodeMember member = item.first;
    if (index > 0) member = members[index];
    return member;
  }
  __device__ __forceinline__ DecodeMember Member(int row) const {
    return MemberAt(row / heads.count);
  }
  __device__ __forceinline__ int Head(int row) const { return heads.first + row % heads.count; }
};

// A whole warp calls this for a run of tiles. The shared tiles come first, and then each member's
// own.
template <int kDim>
__device__ __forceinline__ void LookUpTile(const AttentionArgs& args, const Group& group, int tile,
                                           bool prefetch, GroupShared<kDim>& shared) {
  const DecodeItem& item = group.item;
  KeyRange range = KeyRange{item.first.first_block, item.first_key, item.shared_end}.After(tile);
  GroupTile found{.first_row = 0, .end_row = group.rows()};
  int own_tile = tile - (item.shared_end - item.first_key) / kKeyTile;
#pragma unroll 1
  for (int index = 0; range.empty() && tile < item.tiles; ++index) {
    const DecodeMember& member = group.members[index];
    const KeyRange own{LoadEarly(&member.first_block), item.shared_end,
                       min(LoadEarly(&member.num_keys), item.end_key)};
    range = own.After(own_tile);
    own_tile -= CeilDiv(own.end - own.first, kKeyTile);
    found = {.first_row = index * group.heads.count, .end_row = (index + 1) * group.heads.count};
  }
  found.keys = range.end - range.first;
  if (Warp() == 0) shared.tiles[tile] = found;
  const TileRows rows = shared.rows.LookUp(args.batch, tile, range);
  if (prefetch) Prefetch(args, group.heads.kv_head, rows);
}

// Adds p V to the rows that are `served`. A probability of 0 would not keep another member's
// infinite value out of a row.
template <int kDim>
__device__ __forceinline__ void AddValues(SpanFragments<kDim / 8>& span,
                                          const uint32_t (&p)[kKeyTile / 16][4],
                                          KeyTile<kDim>& values, int head_dim,
                                          const bool (&served)[2]) {
#pragma unroll
  for (int n = 0; n < kDim / 16; ++n) {
    // This branch also keeps nvcc from holding all the sums twice.
    if (n % 4 == 0 && 16 * n >= head_dim) break;
    float sums[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] = span.numerators[2 * n + i / 4][i % 4];
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
      uint32_t v[4];
      values.LoadBTransposed(v, step, n);
      Mma(sums[0], p[step], v[0], v[1]);
      Mma(sums[1], p[step], v[2], v[3]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (served[i % 4 / 2]) span.numerators[2 * n + i / 4][i % 4] = sums[i / 4][i % 4];
    }
  }
}

// It waits for the earlier kernels. Meanwhile the first `prefetch_tiles` come into L2.
template <int kDim>
__device__ __forceinline__ void AttendTogether(const Params& params, const Group& group,
                                               int prefetch_tiles, GroupShared<kDim>& shared) {
  const AttentionArgs& args = params.args;
#pragma unroll 1
  for (int first = 0; first < group.item.tiles; first += kRunTiles) {
    LookUpTile(args, group, first + TileInRun(), first + TileInRun() < prefetch_tiles, shared);
  }
  AwaitEarlierKernels();

#pragma unroll
  for (int pass = 0; pass < DecodeRows(kDim) / kPassRows; ++pass) {
    const int row = pass * kPassRows + RowInPass();
    StartQuery(shared.q, pass, args, group.Member(min(row, group.rows() - 1)).token,
               group.Head(row), row < group.rows());
  }
  TileRing<kDim> ring(shared.ring);
  const auto start = [&](KeyTile<kDim>& to, int tile, bool values) {
    if (tile >= group.item.tiles) return;
    CacheHead(values ? args.v : args.k, group.heads.kv_head, args.head_dim)
        .Start</*kOnce=*/true>(to, shared.rows.Mine(tile));
  };
  ring.Fill(start);

  SpanFragments<kDim / 8> span;
  const int first_row = 16 * Warp();
  for (int index = 0; index < group.item.tiles; ++index) {
    const GroupTile& tile = shared.tiles[index];
    TileScores scores = {};
    KeyTile<kDim>& keys = ring.Take(index, /*values=*/false, start);
    if (tile.Serves(first_row, 16)) AddScores<kDim>(shared.q, keys, scores);
    KeyTile<kDim>& values = ring.Take(index, /*values=*/true, start);
    if (!tile.Serves(first_row, 16)) continue;
    const bool served[2] = {tile.Serves(first_row + FragmentRow(0)),
                            tile.Serves(first_row + FragmentRow(1))};
    uint32_t p[kKeyTile / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      span.TakeScores(half, served[half] ? tile.keys : 0, args.scale, scores, p);
    }
    AddValues<kDim>(span, p, values, args.head_dim, served);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Softmax softmax = span.softmax[half].OverFourLanes();
    const int row = first_row + FragmentRow(half);
    if (row >= group.rows()) continue;
    StoreRow(params, group.Member(row), group.Head(row), group.item.first_key, span, half, softmax,
             0);
  }
}

}  // namespace lockstep::cuda::decode
