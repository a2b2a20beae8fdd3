// Paged flash attention for sequences with one query, by the items of decode_plan.h. The last block
// to finish one of a sequence's spans merges them all.
//
// Order and rounding: those of attention_bf16.cu.
// Free to vary: which sequences share a thread block, which warp has which key or channel, the KV
//   blocks, whether one thread block walks a sequence's spans or each span has its own, and which
//   one merges them.

#include <algorithm>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/attention_decode.cuh"

namespace lockstep::cuda {
namespace decode {
namespace {

template <int kDim>
struct PlannedShared {
  static constexpr int kRows = DecodeRows(kDim);

  Shared<kDim, kRows> tiles;
  bool merges[kRows];  // by member
};

// Merges a row's spans, left to right. Eight threads share the row, each with every eighth pair.
template <int kDim>
__device__ __forceinline__ void MergeRow(const Params& params, const DecodeMember& member,
                                         int head) {
  constexpr int kPairs = kDim / 2 / kLineChunks;
  const AttentionArgs& args = params.args;
  const auto pair_of = [](int n) { return n * kLineChunks + ChunkInLine(); };
  Softmax total;
  FloatPair numerators[kPairs] = {};
#pragma unroll 4
  for (int span = 0; span < CeilDiv(member.num_keys, kKeySpan); ++span) {
    const SpanResult result = params.results.At(member.first_slot + span, head);
    const SpanWeights weights = total.Absorb(*result.softmax, args.scale);
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      const FloatPair pair = reinterpret_cast<const FloatPair*>(result.numerators)[pair_of(n)];
      numerators[n] = {weights.Merge(numerators[n].first, pair.first),
                       weights.Merge(numerators[n].second, pair.second)};
    }
  }
  total = total.WithSink(args, head);
  auto* out = static_cast<uint32_t*>(args.out.Address(member.token, head * args.head_dim));
#pragma unroll
  for (int n = 0; n < kPairs; ++n) {
    if (2 * pair_of(n) >= args.head_dim) continue;
    out[pair_of(n)] =
        PackBf16(total.Output(numerators[n].first), total.Output(numerators[n].second));
  }
  if (ChunkInLine() == 0) total.StoreLogSumExp(args, params.results.heads, member.token, head);
}

// Finishes the members whose other spans are all done. The barriers also keep the next work's
// copies from overtaking a slow warp.
template <int kDim>
__device__ __forceinline__ void MergeFinished(const Params& params, const Work& work,
                                              PlannedShared<kDim>& shared) {
  __syncthreads();
  if (Thread() < work.item.members) {
    const DecodeMember& member = work.members[Thread()];
    shared.merges[Thread()] =
        member.first_slot != kNoSlot &&
        CountArrival(params.arrivals + member.first_slot * params.blocks_per_item + work.block,
                     CeilDiv(member.num_keys, kKeySpan));
  }
  __syncthreads();
  for (int row = RowInPass(); row < work.rows(); row += kPassRows) {
    if (shared.merges[row / work.heads]) MergeRow<kDim>(params, work.Member(row), work.Head(row));
  }
}

template <int kDim>
__global__ void __launch_bounds__(kTileThreads, 2) DecodeAttentionKernel(Params params) {
  AwaitEarlierKernels();
  auto& shared = *SharedMemory<PlannedShared<kDim>>();
  const auto* plan = static_cast<const DecodePlanHeader*>(params.args.batch.plan);
  const int count = plan->items;
  const auto* items = reinterpret_cast<const DecodeItem*>(plan + 1);
  const auto* members = reinterpret_cast<const DecodeMember*>(items + count);

  for (int index = static_cast<int>(blockIdx.x); index < count * params.blocks_per_item;
       index += static_cast<int>(gridDim.x)) {
    const DecodeItem item = items[index / params.blocks_per_item];
    const Work work =
        Work::Of(params, item, members + item.first_member, index % params.blocks_per_item);
    Attend(params, work, shared.tiles);
    MergeFinished(params, work, shared);
  }
}

template <int kDim>
void Launch(Stream& stream, const Params& params, int blocks) {
  static_assert(sizeof(PlannedShared<kDim>) <= kPortableSharedBytes);
  stream.Launch(
      kDim > kUsualHeadDim ? "DecodeAttention/wide" : "DecodeAttention",
      DecodeAttentionKernel<kDim>,
      LaunchShape{
          .blocks = blocks, .threads = kTileThreads, .shared_bytes = sizeof(PlannedShared<kDim>)},
      params);
}

}  // namespace
}  // namespace decode

void DecodeAttentionBf16(Stream& stream, const AttentionArgs& args) {
  const auto params = decode::Params::Of(stream, args);

  // One long sequence among short ones makes the bound on spans far too high, as does a graph. So
  // the spans after the first get a few waves of blocks at most, which take further work in turn.
  constexpr int kSpanBlocksPerMultiprocessor = 8;
  const int first_spans = args.batch.num_sequences * params.blocks_per_item;
  const auto later_spans =
      std::min<int64_t>(int64_t{first_spans} * ((args.batch.max_keys - 1) / kKeySpan),
                        kSpanBlocksPerMultiprocessor * stream.multiprocessors());
  const auto launch = args.head_dim <= 64              ? decode::Launch<64>
                      : args.head_dim <= kUsualHeadDim ? decode::Launch<kUsualHeadDim>
                                                       : decode::Launch<kMaxHeadDim>;
  launch(stream, params, first_spans + static_cast<int>(later_spans));
}

}  // namespace lockstep::cuda
