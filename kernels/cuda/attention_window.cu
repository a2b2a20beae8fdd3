// Sliding-window attention for sequences with one query. A window is short and is seldom shared, so
// there is no plan: a block walks the tiles in one sequence's window, for one tile of heads.
//
// Order and rounding: those of attention_bf16.cu.
// Free to vary: which warp has which key or channel, and the KV blocks.

#include <string>

#include "kernels/cuda/attention_decode.cuh"

namespace lockstep::cuda {
namespace decode {
namespace {

template <int kDim>
struct WindowShared {
  Shared<kDim, kDecodeHeads> tiles;
  DecodeMember member;
};

// Narrow heads leave room for four blocks an SM, which hide one another's short pipelines.
template <int kDim>
__global__ void __launch_bounds__(kTileThreads, kDim <= 64 ? 4 : 2)
    WindowDecodeKernel(Params params) {
  AwaitEarlierKernels();
  const int index = static_cast<int>(blockIdx.x);
  const AttentionSequence sequence = params.args.batch.sequences[index / params.blocks_per_item];
  if (sequence.num_queries != 1) return;
  auto& shared = *SharedMemory<WindowShared<kDim>>();
  if (Thread() == 0) {
    shared.member = {sequence.first_query, sequence.num_keys, sequence.first_block};
  }
  __syncthreads();

  const int first_key = params.args.FirstKey(sequence.num_keys - 1);
  const int first_tile = first_key & -kKeyTile;
  const DecodeItem item{.members = 1,
                        .first_key = first_tile,
                        .shared_end = first_tile,
                        .end_key = sequence.num_keys};
  Work work = Work::Of(params, item, &shared.member, index % params.blocks_per_item);
  work.unseen = first_key - first_tile;
  Attend(params, work, shared.tiles);
}

template <int kDim>
void Launch(Stream& stream, const Params& params) {
  static_assert(sizeof(WindowShared<kDim>) <= kPortableSharedBytes);
  static const std::string name = "WindowAttention/" + std::to_string(kDim);
  stream.Launch(name.c_str(), WindowDecodeKernel<kDim>,
                LaunchShape{.blocks = params.args.batch.num_sequences * params.blocks_per_item,
                            .threads = kTileThreads,
                            .shared_bytes = sizeof(WindowShared<kDim>)},
                params);
}

}  // namespace
}  // namespace decode

void WindowDecodeAttentionBf16(Stream& stream, const AttentionArgs& args) {
  const auto launch = args.head_dim <= 64              ? decode::Launch<64>
                      : args.head_dim <= kUsualHeadDim ? decode::Launch<kUsualHeadDim>
                                                       : decode::Launch<kMaxHeadDim>;
  launch(stream, decode::Params::Of(stream, args));
}

}  // namespace lockstep::cuda
