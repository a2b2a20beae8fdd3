// How the prefill attention kernel finds a block's rows, and a warp's work on its share of them.
// attention_bf16.cu states the order and the rounding.
//
// A sequence's rows are its (query, head) pairs for one KV head, so heads of any group size share
// the tiles of K and V. A block takes 64 rows, and a warp 16.
#pragma once

#include <cfloat>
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

  static Params Of(const AttentionArgs& args) {
    const int heads = args.q.cols / args.head_dim;
    const int kv_heads = args.k.cols / args.head_dim;
    return {args, heads, kv_heads, heads / kv_heads};
  }

  // An upper bound on the blocks' works. At worst, every sequence ends in one with a single row.
  int Works() const {
    const int sequences = args.batch.num_sequences;
    return kv_heads * (sequences + (args.q.rows * group - sequences) / kBlockRows);
  }
};

// A block's rows. Its members count rows from the block's first.
struct Work {
  AttentionSequence sequence;  // it has no queries if the block has no work
  int kv_head;
  int first_row;

  __device__ __forceinline__ int Rows(const Params& params) const {
    return sequence.num_queries * params.group - first_row;
  }
  __device__ __forceinline__ int Token(const Params& params, int row) const {
    return sequence.first_query + Query(params, row);
  }
  __device__ __forceinline__ int Head(const Params& params, int row) const {
    return kv_head * params.group + (first_row + row) % params.group;
  }
  __device__ __forceinline__ int Position(const Params& params, int row) const {
    return sequence.num_keys - sequence.num_queries + Query(params, row);
  }

  // The keys that the rows see, from the start of a tile.
  __device__ __forceinline__ KeyRange Seen(const Params& params) const {
    const int first = params.args.FirstKey(Position(params, 0));
    return {sequence.first_block, first & -kKeyTile, Position(params, kBlockRows - 1) + 1,
            first % kKeyTile};
  }

 private:
  // A row beyond the sequence stands for the last query.
  __device__ __forceinline__ int Query(const Params& params, int row) const {
    return min((first_row + row) / params.group, sequence.num_queries - 1);
  }
};

// A whole warp calls this.
__device__ __forceinline__ Work FindWork(const Params& params, int index) {
  const AttentionBatch& batch = params.args.batch;
  const auto works_of = [&](int sequence) {
    const int queries = batch.sequences[sequence].num_queries;
    return queries == 1 && HasDecodeKernel(params.args)
               ? 0
               : CeilDiv(queries * params.group, kBlockRows);
  };
  // The shuffle keeps nvcc from holding each lane's share of them in registers between works.
  const int sequences = __shfl_sync(kAllLanes, batch.num_sequences, 0);
  const Place place = FindItem(index / params.kv_heads, sequences, works_of);
  if (place.owner < 0) return {};
  // Later rows see more keys, so they start first.
  return {batch.sequences[place.owner], index % params.kv_heads,
          (works_of(place.owner) - 1 - place.index) * kBlockRows};
}

// The sums over finished spans. They are touched once a span, and registers are short.
template <int kDim>
struct TotalNumerators {
  Quad quads[kDim / 8][kTileThreads];
};
struct TotalSoftmaxes {
  Softmax rows[2][kTileThreads / 4];  // by half, for each four lanes
};

// A warp's 16 rows. kDim is the head size, or more: the channels beyond the head are zeros.
template <int kDim>
class WarpRows {
 public:
  __device__ __forceinline__ WarpRows(const Params& params, const Work& work)
      : params_(params),
        work_(work),
        first_plain_(params.args.window > 0 ? params.args.FirstKey(WarpPosition(kWarpRows - 1)) + 1
                                            : 0),
        last_plain_(WarpPosition(0) - (kKeyTile - 1)) {}

  // The first part of a tile's step: the scores, and each row's move to its new maximum.
  __device__ __forceinline__ void Score(SharedTile<kBlockRows, kDim / 8>& queries,
                                        KeyTile<kDim>& keys, int tile, TileScores& scores) {
    AddScores<kDim>(queries, keys, scores);
    if (tile < first_plain_ || tile > last_plain_) Mask(tile, scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      span_.Rescale(half, span_.MaxWith(half, scores), params_.args.scale);
    }
  }

  // The second part. The tensor cores add 16 keys while the next 16 are exponentiated.
  __device__ __forceinline__ void AddValues(const TileScores& scores, KeyTile<kDim>& values) {
    uint32_t p[kKeyTile / 16][4];
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        span_.Exponentiate(half, step, scores, params_.args.scale, p);
      }
#pragma unroll
      for (int n = 0; n < kDim / 16; ++n) {
        uint32_t v[4];
        values.LoadBTransposed(v, step, n);
        Mma(span_.numerators[2 * n], p[step], v[0], v[1]);
        Mma(span_.numerators[2 * n + 1], p[step], v[2], v[3]);
      }
    }
  }

  // Merges the span into the totals, and starts a new one. The last finishes the rows instead.
  __device__ __forceinline__ void EndSpan(bool first, bool last, TotalNumerators<kDim>& numerators,
                                          TotalSoftmaxes& softmaxes) {
    Softmax totals[2] = {span_.softmax[0].OverFourLanes(), span_.softmax[1].OverFourLanes()};
    // Merging a first span into empty totals would change nothing but the sign of a zero.
    if (!first) Merge(numerators, softmaxes, totals);
    if (last) return StoreOutput(totals);
    __syncwarp();  // A row's four lanes have all read what they now overwrite.
#pragma unroll
    for (int half = 0; half < 2; ++half) softmaxes.rows[half][threadIdx.x / 4] = totals[half];
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const float(&sums)[4] = span_.numerators[n];
      numerators.quads[n][Thread()] = {sums[0], sums[1], sums[2], sums[3]};
    }
    span_ = {};
  }

 private:
  __device__ __forceinline__ int WarpPosition(int row) const {
    return work_.Position(params_, Warp() * kWarpRows + row);
  }

  __device__ __forceinline__ void Mask(int tile, TileScores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = WarpPosition(FragmentRow(half));
      const int first = params_.args.FirstKey(position) - tile;
      const int last = position - tile;
      MaskScores(half, KeysBelow(last + 1) & ~KeysBelow(first), scores);
      // A row that sees none of the tile gets a finite maximum, so as not to form -inf minus -inf.
      // Its sums stay as they are, and it loses that maximum again where its keys begin.
      float& max = span_.softmax[half].max;
      if (first >= 0) max = -kInfinity;
      if (first >= kKeyTile || last < 0) max = fmaxf(max, -FLT_MAX);
    }
  }

  // Replaces the span's numerators, and its softmaxes in `totals`, by those of all spans so far.
  __device__ __forceinline__ void Merge(const TotalNumerators<kDim>& numerators,
                                        const TotalSoftmaxes& softmaxes, Softmax (&totals)[2]) {
    SpanWeights weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Softmax total = softmaxes.rows[half][threadIdx.x / 4];
      weights[half] = total.Absorb(totals[half], params_.args.scale);
      totals[half] = total;
    }
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      // This branch also keeps nvcc from starting more loads than it has registers for.
      if (8 * n == kUsualHeadDim && 8 * n >= params_.args.head_dim) break;
      const Quad total = numerators.quads[n][Thread()];
      float(&sums)[4] = span_.numerators[n];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = weights[i / 2].Merge(total[i], sums[i]);
    }
  }

  __device__ __forceinline__ void StoreOutput(const Softmax (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Warp() * kWarpRows + FragmentRow(half);
      if (row >= work_.Rows(params_)) continue;
      span_.StoreOutput(half, totals[half], params_.args, params_.heads, work_.Token(params_, row),
                        work_.Head(params_, row), 0);
    }
  }

  const Params& params_;
  const Work& work_;
  // A tile that begins between these two needs no mask.
  const int first_plain_;
  const int last_plain_;
  SpanFragments<kDim / 8> span_;
};

}  // namespace lockstep::cuda::prefill
