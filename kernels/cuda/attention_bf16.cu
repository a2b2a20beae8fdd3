// Paged flash attention on the tensor cores. It takes any batch with heads of up to kUsualHeadDim.
// The kernels for wider heads and for decodes give the same bits.
//
// Order: keys come upward in tiles of kKeyTile, counted from position 0. A score takes k16 steps
//   along the head, and a numerator along the keys. A row's denominator is four partial sums, one
//   in each lane that holds the row. The softmax restarts every kKeySpan keys, and spans are merged
//   left to right. Masked keys have probability 0 exactly. A window leaves the tiles and spans
//   where they are, and a sink joins the denominator last.
// Rounding: probabilities are rounded to bf16 before they multiply V, and enter the denominator
//   unrounded. The output is rounded to bf16.
// Free to vary: which rows share a tile, and the KV blocks.

#include "kernels/cuda/attention_rows.cuh"

namespace lockstep::cuda {
namespace prefill {
namespace {

template <int kDim>
struct Shared {
  struct Stage {
    KeyTile<kDim> k;
    KeyTile<kDim> v;
  };
  Stage stages[2];
  Totals<kDim> totals;
};

template <int kDim>
__global__ void __launch_bounds__(kTileThreads, 2) AttentionBf16Kernel(Params params) {
  AwaitEarlierKernels();
  const AttentionArgs& args = params.args;
  const Work work = FindWork(params, static_cast<int>(blockIdx.x));
  if (work.sequence.num_queries == 0) return;
  auto& shared = *SharedMemory<Shared<kDim>>();
  const SeenKeys seen = work.Seen(params, 0, kBlockRows);

  // KV blocks are looked up a tile ahead, so that no copy waits for the table.
  PagedTile next(args.batch, work.FirstTile(seen));
  const auto start = [&](typename Shared<kDim>::Stage& stage, int key) {
    next.Start(stage.k, args.k, work.kv_head, args.head_dim);
    next.Start(stage.v, args.v, work.kv_head, args.head_dim);
    CommitCopies();
    next = PagedTile(args.batch, work.TileAfter(seen, key));
  };
  start(shared.stages[0], seen.first_tile());
  WarpRows<kDim> rows(params, work);
  uint32_t q[kDim / 16][4];
  rows.LoadQueries(q);

  for (int key = seen.first_tile(), stage = 0; key <= seen.last; key += kKeyTile, stage ^= 1) {
    WaitForCopies<0>();
    __syncthreads();
    start(shared.stages[stage ^ 1], key + kKeyTile);
    if (!rows.Sees(key)) continue;
    Scores scores = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      AddScores<kDim>(scores, q[step], shared.stages[stage].k, step);
    }
    rows.Attend(scores, shared.stages[stage].v, key, shared.totals);
  }
  rows.StoreOutput(shared.totals);
}

template <int kDim>
void Launch(Stream& stream, const Params& params) {
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes);
  stream.Launch(
      "AttentionBf16", AttentionBf16Kernel<kDim>,
      LaunchShape{
          .blocks = params.items, .threads = kTileThreads, .shared_bytes = sizeof(Shared<kDim>)},
      params);
}

}  // namespace
}  // namespace prefill

void AttentionBf16(Stream& stream, const AttentionArgs& args) {
  (args.head_dim <= 64 ? prefill::Launch<64>
                       : prefill::Launch<kUsualHeadDim>)(stream, prefill::Params::Of(args));
}

}  // namespace lockstep::cuda
