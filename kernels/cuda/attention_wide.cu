// Paged flash attention on the tensor cores, for heads wider than kUsualHeadDim.
//
// A span's numerators take half of the registers, and one tile each of q, K and V takes all of the
// shared memory. So K arrives while V is in use and V while K is, and the totals over spans lie in
// the workspace. To bound those, the grid is no larger than the GPU, and its blocks take their work
// from a queue.
//
// Order and rounding: those of attention_bf16.cu.
// Free to vary: what that leaves free, and which block has which rows.

#include <algorithm>

#include "kernels/cuda/attention_rows.cuh"

namespace lockstep::cuda {
namespace prefill {
namespace {

constexpr int kDim = kMaxHeadDim;
constexpr int kBlocksPerMultiprocessor = 2;

static_assert(sizeof(Totals<kDim>) <= kFewestWorkspaceBytes);

struct WideParams {
  Params params;
  Totals<kDim>* totals;  // for each block
  uint32_t* queue;
};

struct Shared {
  SharedTile<kBlockRows, kDim / 8> q;
  KeyTile<kDim> k;
  KeyTile<kDim> v;
  uint32_t items[2];  // in turn, since a slow warp may not yet have read the one before
};
static_assert(sizeof(Shared) <= kPortableSharedBytes);

// Block i begins with item i. Every item is followed by one visit to the queue, so the last visitor
// knows itself, and leaves the counter at zero. The barrier also ends the use of the tiles.
__device__ __forceinline__ uint32_t NextItem(const WideParams& wide, uint32_t& shared_item) {
  if (Thread() == 0) {
    const uint32_t taken = atomicAdd(wide.queue, 1u);
    if (taken + 1 == static_cast<uint32_t>(wide.params.items)) *wide.queue = 0;
    shared_item = gridDim.x + taken;
  }
  __syncthreads();
  return shared_item;
}

__device__ __forceinline__ void StartQueries(const Params& params, const Work& work,
                                             Shared& shared) {
  const AttentionArgs& args = params.args;
  for (int pass = 0; pass < kBlockRows / kPassRows; ++pass) {
    const int wanted = pass * kPassRows + RowInPass();
    const int row = min(wanted, work.Rows(params) - 1);
    const void* q = args.q.Address(work.Token(params, row), work.Head(params, row) * args.head_dim);
    shared.q.CopyRow(pass, static_cast<const Chunk*>(q) + ChunkInLine(), row == wanted,
                     args.head_dim / 8);
  }
}

__device__ __forceinline__ void AttendRows(const Params& params, const Work& work, Shared& shared,
                                           Totals<kDim>& totals) {
  const AttentionArgs& args = params.args;
  const SeenKeys seen = work.Seen(params, 0, kBlockRows);
  PagedTile tile(args.batch, work.FirstTile(seen));
  StartQueries(params, work, shared);
  tile.Start(shared.k, args.k, work.kv_head, args.head_dim);
  CommitCopies();
  WarpRows<kDim> rows(params, work);

  for (int key = seen.first_tile(); key <= seen.last; key += kKeyTile) {
    WaitForCopies<0>();
    __syncthreads();
    tile.Start(shared.v, args.v, work.kv_head, args.head_dim);
    CommitCopies();
    tile = PagedTile(args.batch, work.TileAfter(seen, key));
    Scores scores = {};
    if (rows.Sees(key)) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        uint32_t q[4];
        shared.q.LoadA(q, Warp(), step);
        AddScores<kDim>(scores, q, shared.k, step);
      }
    }
    WaitForCopies<0>();
    __syncthreads();
    tile.Start(shared.k, args.k, work.kv_head, args.head_dim);
    CommitCopies();
    if (rows.Sees(key)) rows.Attend(scores, shared.v, key, totals);
  }
  rows.StoreOutput(totals);
}

__global__ void __launch_bounds__(kTileThreads, kBlocksPerMultiprocessor)
    WideAttentionKernel(WideParams wide) {
  AwaitEarlierKernels();
  Shared& shared = *SharedMemory<Shared>();
  for (uint32_t item = blockIdx.x, turn = 0; item < static_cast<uint32_t>(wide.params.items);
       item = NextItem(wide, shared.items[turn ^= 1])) {
    const Work work = FindWork(wide.params, static_cast<int>(item));
    if (work.sequence.num_queries > 0) {
      AttendRows(wide.params, work, shared, wide.totals[blockIdx.x]);
    }
  }
}

void Launch(Stream& stream, const Params& params) {
  const Workspace& workspace = stream.workspace();
  const int blocks = std::min({params.items, kBlocksPerMultiprocessor * stream.multiprocessors(),
                               static_cast<int>(workspace.bytes / sizeof(Totals<kDim>))});
  stream.Launch(
      "AttentionBf16/wide", WideAttentionKernel,
      LaunchShape{
          .blocks = std::max(blocks, 1), .threads = kTileThreads, .shared_bytes = sizeof(Shared)},
      WideParams{params, static_cast<Totals<kDim>*>(workspace.data), workspace.counters});
}

}  // namespace
}  // namespace prefill

void WideAttentionBf16(Stream& stream, const AttentionArgs& args) {
  prefill::Launch(stream, prefill::Params::Of(args));
}

}  // namespace lockstep::cuda
