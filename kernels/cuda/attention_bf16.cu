// Paged flash attention on the tensor cores. It takes any batch, and attention_decode.cu gives the
// same bits where a sequence has one query.
//
// A sequence's rows are its (query, head) pairs for one KV head, so heads of any group size share
// the tiles of K and V. A block takes 64 rows, and a warp 16.
//
// Order: keys come upward in tiles of kKeyTile, counted from position 0. A score takes k16 steps
//   along the head, and a numerator along the keys. A row's denominator is four partial sums, one
//   in each lane that holds the row. The softmax restarts every kKeySpan keys, and spans are merged
//   left to right. Masked keys have probability 0 exactly.
// Rounding: probabilities are rounded to bf16 before they multiply V, and enter the denominator
//   unrounded. The output is rounded to bf16.
// Free to vary: which rows share a tile, and the KV blocks.

#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/paged_tile.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarpRows = 16;
constexpr int kBlockRows = kWarpRows * kTileThreads / kWarpSize;

struct Params {
  AttentionArgs args;
  int heads;
  int kv_heads;
  int group;  // heads / kv_heads
};

// kDim is the head size, or more: the channels beyond the head are zeros.
template <int kDim>
struct Shared {
  struct Stage {
    SharedTile<kKeyTile, kDim / 8> k;
    SharedTile<kKeyTile, kDim / 8> v;
  };
  Stage stages[2];
  // Each thread's numerators over finished spans. They are touched once a span, and registers are
  // short.
  Quad totals[kDim / 8][kTileThreads];
};

// One tile of rows.
struct Work {
  AttentionSequence sequence;  // it has no queries if the block has no work
  int kv_head;
  int first_row;
};

// The position of the last of `count` rows from `first`, or -1 if the sequence ends before them.
__device__ __forceinline__ int LastPosition(const AttentionSequence& sequence, int group, int first,
                                            int count) {
  const int rows = sequence.num_queries * group;
  if (first >= rows) return -1;
  return sequence.num_keys - sequence.num_queries + (min(first + count, rows) - 1) / group;
}

__device__ __forceinline__ Work FindWork(const Params& params) {
  const AttentionBatch& batch = params.args.batch;
  const auto tiles_of = [&](int index) {
    const int queries = batch.sequences[index].num_queries;
    return queries == 1 && batch.plan != nullptr ? 0 : CeilDiv(queries * params.group, kBlockRows);
  };
  const int item = static_cast<int>(blockIdx.x);
  const Place place = FindItem(item / params.kv_heads, batch.num_sequences, tiles_of);
  if (place.owner < 0) return {};
  // Later rows see more keys, so they start first.
  return {batch.sequences[place.owner], item % params.kv_heads,
          (tiles_of(place.owner) - 1 - place.index) * kBlockRows};
}

// A warp's 16 rows.
template <int kDim>
class WarpRows {
 public:
  __device__ __forceinline__ WarpRows(const Params& params, const Work& work)
      : params_(params), work_(work) {
    const AttentionArgs& args = params.args;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      position_[half] = LastPosition(work.sequence, params.group, Row(half), 1);
      const auto* q =
          static_cast<const uint32_t*>(args.q.Address(Token(half), Head(half) * args.head_dim));
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        q_[n / 2][n % 2 * 2 + half] = Exists(half, n) ? q[(8 * n + FragmentCol()) / 2] : 0;
      }
    }
  }

  __device__ __forceinline__ void AttendTile(typename Shared<kDim>::Stage& stage, int first_key) {
    float scores[kKeyTile / 8][4] = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kKeyTile / 16; ++n) {
        uint32_t k[4];
        stage.k.LoadB(k, n, step);
        Mma(scores[2 * n], q_[step], k[0], k[1]);
        Mma(scores[2 * n + 1], q_[step], k[2], k[3]);
      }
    }

    uint32_t p[kKeyTile / 16][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      span_.TakeScores(half, position_[half] - first_key, params_.args.scale, scores, p);
    }

#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kDim / 16; ++n) {
        uint32_t v[4];
        stage.v.LoadBTransposed(v, step, n);
        Mma(span_.numerators[2 * n], p[step], v[0], v[1]);
        Mma(span_.numerators[2 * n + 1], p[step], v[2], v[3]);
      }
    }
  }

  // Merges the span into the totals, and starts a new one.
  __device__ __forceinline__ void MergeSpan(Shared<kDim>& shared, bool is_first) {
    SpanWeights weights[2];
    span_.EndSpan(total_, params_.args.scale, weights);
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      Quad total = is_first ? Quad{} : shared.totals[n][Thread()];
      span_.MoveInto(total, n, weights);
      shared.totals[n][Thread()] = total;
    }
  }

  __device__ __forceinline__ void StoreOutput(const Shared<kDim>& shared) const {
    const AttentionArgs& args = params_.args;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (position_[half] < 0) continue;
      const Softmax& softmax = total_[half];
      auto* out = static_cast<uint32_t*>(args.out.Address(Token(half), Head(half) * args.head_dim));
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        const Quad total = shared.totals[n][Thread()];
        const uint32_t pair =
            PackBf16(softmax.Output(total[2 * half]), softmax.Output(total[2 * half + 1]));
        if (Exists(half, n)) out[(8 * n + FragmentCol()) / 2] = pair;
      }
      if (FragmentCol() == 0) softmax.StoreLogSumExp(args, params_.heads, Token(half), Head(half));
    }
  }

 private:
  __device__ __forceinline__ int Row(int half) const {
    return work_.first_row + Warp() * kWarpRows + FragmentRow(half);
  }
  __device__ __forceinline__ int Token(int half) const {
    return work_.sequence.first_query + Row(half) / params_.group;
  }
  __device__ __forceinline__ int Head(int half) const {
    return work_.kv_head * params_.group + Row(half) % params_.group;
  }
  // Whether the row exists, and has the channels from 8 n on.
  __device__ __forceinline__ bool Exists(int half, int n) const {
    return position_[half] >= 0 && 8 * n < params_.args.head_dim;
  }

  const Params& params_;
  const Work& work_;
  int position_[2];  // -1 for a row beyond the sequence
  uint32_t q_[kDim / 16][4];
  SpanFragments<kDim / 8> span_;
  Softmax total_[2];
};

template <int kDim>
__global__ void __launch_bounds__(kTileThreads, 2) AttentionBf16Kernel(Params params) {
  AwaitEarlierKernels();
  const AttentionArgs& args = params.args;
  const Work work = FindWork(params);
  if (work.sequence.num_queries == 0) return;
  auto& shared = *SharedMemory<Shared<kDim>>();
  const int end_key = LastPosition(work.sequence, params.group, work.first_row, kBlockRows) + 1;

  // KV blocks are looked up a tile ahead, so that no copy waits for the table.
  PagedTile next(args.batch, {work.sequence.first_block, 0, end_key});
  const auto start = [&](typename Shared<kDim>::Stage& stage, int key) {
    next.Start(stage.k, args.k, work.kv_head, args.head_dim);
    next.Start(stage.v, args.v, work.kv_head, args.head_dim);
    CommitCopies();
    next = PagedTile(args.batch, {work.sequence.first_block, key + kKeyTile, end_key});
  };
  start(shared.stages[0], 0);
  WarpRows<kDim> rows(params, work);
  // Beyond this key the warp only loads.
  const int last_key =
      LastPosition(work.sequence, params.group, work.first_row + Warp() * kWarpRows, kWarpRows);

  for (int key = 0, stage = 0; key < end_key; key += kKeyTile, stage ^= 1) {
    const int next_key = key + kKeyTile;
    WaitForCopies<0>();
    __syncthreads();
    start(shared.stages[stage ^ 1], next_key);
    if (key > last_key) continue;
    rows.AttendTile(shared.stages[stage], key);
    if (next_key % kKeySpan == 0 || next_key > last_key) {
      rows.MergeSpan(shared, /*is_first=*/key < kKeySpan);
    }
  }
  rows.StoreOutput(shared);
}

template <int kDim>
void Launch(Stream& stream, const Params& params, int blocks) {
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes);
  stream.Launch(
      "AttentionBf16", AttentionBf16Kernel<kDim>,
      LaunchShape{.blocks = blocks, .threads = kTileThreads, .shared_bytes = sizeof(Shared<kDim>)},
      params);
}

}  // namespace

void AttentionBf16(Stream& stream, const AttentionArgs& args) {
  const int heads = args.q.cols / args.head_dim;
  const int kv_heads = args.k.cols / args.head_dim;
  const Params params{args, heads, kv_heads, heads / kv_heads};

  // At worst, every sequence ends in a tile with one row.
  const int sequences = args.batch.num_sequences;
  const int blocks = kv_heads * (sequences + (args.q.rows * params.group - sequences) / kBlockRows);
  (args.head_dim <= 64 ? Launch<64> : Launch<kUsualHeadDim>)(stream, params, blocks);
}

}  // namespace lockstep::cuda
