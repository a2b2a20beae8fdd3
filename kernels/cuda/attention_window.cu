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

// Narrow heads leave room for four blocks an SM, which hide one another's short pipelines.
template <int kDim, int kHalves>
__global__ void __launch_bounds__(kTileThreads, kDim <= 64 ? 4 : 2)
    WindowDecodeKernel(Params params) {
  AwaitEarlierKernels();
  const int index = static_cast<int>(blockIdx.x);
  const AttentionSequence sequence = params.args.batch.sequences[index / params.blocks_per_item];
  if (sequence.num_queries != 1) return;
  const int first_key = params.args.FirstKey(sequence.num_keys - 1);
  const int first_tile = first_key & -kKeyTile;
  AttendAlone<kDim, kHalves>(
      params, {sequence.first_query, sequence.num_keys, sequence.first_block},
      Heads::Of(params, index % params.blocks_per_item),
      {sequence.first_block, first_tile, sequence.num_keys, first_key - first_tile},
      /*prefetch_tiles=*/0, *SharedMemory<SequenceShared<kDim>>());
}

}  // namespace
}  // namespace decode

void WindowDecodeAttentionBf16(Stream& stream, const AttentionArgs& args) {
  const auto params = decode::Params::Of(stream, args);
  params.Dispatch([&]<int kDim, int kHalves>() {
    constexpr size_t kSharedBytes = sizeof(decode::SequenceShared<kDim>);
    static_assert(kSharedBytes <= kPortableSharedBytes);
    static const std::string name = "WindowAttention/" + std::to_string(kDim);
    stream.Launch(name.c_str(), decode::WindowDecodeKernel<kDim, kHalves>,
                  LaunchShape{.blocks = args.batch.num_sequences * params.blocks_per_item,
                              .threads = kTileThreads,
                              .shared_bytes = kSharedBytes},
                  params);
  });
}

}  // namespace lockstep::cuda
