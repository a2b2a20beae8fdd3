// Paged flash attention on the tensor cores. It takes any batch, and the kernels for decodes give
// the same bits.
//
// A span's numerators take much of the registers, and q, K and V take the shared memory, so the
// totals over spans lie in the workspace. To bound those, the grid is no larger than the GPU, and
// its blocks take their work from a queue.
//
// Order: keys come upward in tiles of kKeyTile, counted from position 0. A score takes k16 steps
//   along the head, and a numerator along the keys. A row's denominator is four partial sums, one
//   in each lane that holds the row. The softmax restarts every kKeySpan keys, and spans are merged
//   left to right. Masked keys have probability 0 exactly. A window leaves the tiles and spans
//   where they are, and a sink joins the denominator last.
// Rounding: probabilities are rounded to bf16 before they multiply V, and enter the denominator
//   unrounded. The output is rounded to bf16.
// Free to vary: which rows share a block, which block that is, and the KV blocks.

#include <algorithm>

#include "kernels/cuda/attention_rows.cuh"

namespace lockstep::cuda {
namespace prefill {
namespace {

struct QueuedParams {
  Params params;
  int works;
  void* totals;  // the numerators, for each block
  uint32_t* queue;
};

template <int kDim>
struct Shared {
  SharedTile<kBlockRows, kDim / 8> q;
  typename TileRing<kDim>::Buffers ring;
  RowTable<kRunTiles> rows;
  TotalSoftmaxes softmaxes;
  Work work;
};

template <int kDim>
__device__ __forceinline__ void AttendRows(const Params& params, Shared<kDim>& shared,
                                           TotalNumerators<kDim>& totals) {
  const AttentionArgs& args = params.args;
  const Work& work = shared.work;
  const int first_key = work.Seen(params).first;
  const int tiles = CeilDiv(work.Seen(params).end - first_key, kKeyTile);
#pragma unroll 1
  for (int pass = 0; pass < kBlockRows / kPassRows; ++pass) {
    const int row = pass * kPassRows + RowInPass();
    StartQuery(shared.q, pass, args, work.Token(params, row), work.Head(params, row),
               row < work.Rows(params));
  }
  TileRing<kDim> ring(shared.ring);
  const auto start = [&](KeyTile<kDim>& to, int tile, bool values) {
    if (tile >= tiles) return;
    if (!values && tile % kRunTiles == 0) {
      shared.rows.LookUp(args.batch, TileInRun(), work.Seen(params).After(tile + TileInRun()));
    }
    CacheHead(values ? args.v : args.k, work.kv_head, args.head_dim)
        .Start</*kOnce=*/false>(to, shared.rows.Mine(tile % kRunTiles));
  };
  ring.Fill(start);

  WarpRows<kDim> rows(params, work);
  for (int tile = 0; tile < tiles;) {
    const bool first_span = tile == 0;
    do {
      TileScores scores = {};
      rows.Score(shared.q, ring.Take(tile, /*values=*/false, start), first_key + tile * kKeyTile,
                 scores);
      rows.AddValues(scores, ring.Take(tile, /*values=*/true, start));
      ++tile;
    } while (tile < tiles && (first_key + tile * kKeyTile) % kKeySpan != 0);
    rows.EndSpan(first_span, /*last=*/tile == tiles, totals, shared.softmaxes);
  }
}

template <int kDim>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<kDim>)
    AttentionBf16Kernel(QueuedParams queued) {
  AwaitEarlierKernels();
  auto& shared = *SharedMemory<Shared<kDim>>();
  auto& totals = static_cast<TotalNumerators<kDim>*>(queued.totals)[blockIdx.x];
  for (bool first = true;; first = false) {
    if (Warp() == 0) {
      // The bound on works may be too high, but the queue must see every one of them taken.
      Work work{};
      for (; work.sequence.num_queries == 0; first = false) {
        int index = static_cast<int>(blockIdx.x);
        if (!first && Lane() == 0) index = TakeFromQueue(queued.queue, queued.works);
        index = __shfl_sync(kAllLanes, index, 0);
        if (index >= queued.works) break;
        work = FindWork(queued.params, index);
      }
      if (Lane() == 0) shared.work = work;
    }
    __syncthreads();
    if (shared.work.sequence.num_queries == 0) return;
    AttendRows(queued.params, shared, totals);
    __syncthreads();
  }
}

template <int kDim>
void Launch(Stream& stream, const Params& params) {
  constexpr size_t kTotalsBytes = sizeof(TotalNumerators<kDim>);
  static_assert(kTotalsBytes <= kFewestWorkspaceBytes);
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes);
  const Workspace& workspace = stream.workspace();
  const int works = params.Works();
  const int blocks = std::min(
      {works, ResidentBlocks(stream, kDim), static_cast<int>(workspace.bytes / kTotalsBytes)});
  stream.Launch(kDim > kUsualHeadDim ? "AttentionBf16/wide" : "AttentionBf16",
                AttentionBf16Kernel<kDim>,
                LaunchShape{.blocks = std::max(blocks, 1),
                            .threads = kTileThreads,
                            .shared_bytes = sizeof(Shared<kDim>),
                            .spreads = works < ResidentBlocks(stream, kDim)},
                QueuedParams{params, works, workspace.data, workspace.counters});
}

}  // namespace
}  // namespace prefill

void AttentionBf16(Stream& stream, const AttentionArgs& args) {
  const auto launch = args.head_dim <= 64              ? prefill::Launch<64>
                      : args.head_dim <= kUsualHeadDim ? prefill::Launch<kUsualHeadDim>
                                                       : prefill::Launch<kMaxHeadDim>;
  launch(stream, prefill::Params::Of(args));
}

}  // namespace lockstep::cuda
