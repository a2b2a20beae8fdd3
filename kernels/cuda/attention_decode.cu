// Paged flash attention for sequences with one query, by the items of decode_plan.h. The grid is no
// larger than the GPU, and its blocks take their work from a queue. The last block to finish one of
// a sequence's spans merges them all.
//
// Order and rounding: those of attention_bf16.cu.
// Free to vary: which sequences share a thread block, which warp has which row, key or channel, the
//   KV blocks, whether one thread block walks a sequence's spans or each span has its own, and
//   which one merges them.

#include <algorithm>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/attention_group.cuh"

namespace lockstep::cuda {
namespace decode {
namespace {

struct PlannedParams {
  Params params;
  uint32_t* arrivals;  // [a sequence's first slot][block of an item]
  uint32_t* queue;
  int prefetch_tiles;  // that the whole grid may ask for
};

// The threads that merge one row, and take its quads in turn.
constexpr int kMergeThreads = 16;

// Each thread's part of the spans whose loads are in flight together.
template <int kDim>
struct MergeShared {
  static constexpr int kQuads = kDim / kQuad / kMergeThreads;
  static constexpr int kSpans = kDim <= kUsualHeadDim ? kMergeThreads : kMergeThreads / 2;

  Quad numerators[kSpans][kQuads][kTileThreads];
};

struct Work {
  Group group;         // it has no members if there is no work left
  int block;           // among the item's
  int prefetch_tiles;  // that it asks for before it waits for the kernel before
  bool only;           // the queue is empty from the start
};

template <int kDim>
struct PlannedShared {
  union {
    SequenceShared<kDim> sequence;
    GroupShared<kDim> group;
    MergeShared<kDim> merge;
  };
  bool merges[DecodeRows(kDim)];  // by member
  Work works[2];                  // in turn: the next is fetched while a merge needs the last
};

// Merges a row's spans, left to right, and finishes the row if it `exists`. A whole warp calls this
// for one member. Each of a row's threads finds the weights of one span. The loops stay rolled,
// since a small batch spends more time on fetching these instructions than on running them.
template <int kDim>
__device__ __forceinline__ void MergeRow(const Params& params, const DecodeMember& member, int head,
                                         bool exists, MergeShared<kDim>& shared) {
  constexpr int kQuads = MergeShared<kDim>::kQuads;
  const AttentionArgs& args = params.args;
  const int place = Lane() % kMergeThreads;
  const auto col_of = [&](int n) { return kQuad * (n * kMergeThreads + place); };
  const auto from = [&](int other, float value) {
    return __shfl_sync(kAllLanes, value, Lane() - place + other);
  };
  const int end_slot = member.first_slot + CeilDiv(member.num_keys, kKeySpan);
  Softmax total;
  Quad numerators[kQuads] = {};
#pragma unroll 1
  for (int first = member.first_slot; first < end_slot; first += MergeShared<kDim>::kSpans) {
    const int count = min(end_slot - first, MergeShared<kDim>::kSpans);
    const Softmax mine = *params.results.At(first + min(place, count - 1), head).softmax;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const float* span = params.results.At(first + i, head).numerators;
#pragma unroll
      for (int n = 0; n < kQuads; ++n) {
        CopyAsync(&shared.numerators[i][n][Thread()], span + col_of(n), true);
      }
    }
    CommitCopies();

    // The maximum over the spans up to this thread's.
    float max = fmaxf(total.max, mine.max);
#pragma unroll
    for (int distance = 1; distance < kMergeThreads; distance *= 2) {
      const float below = __shfl_up_sync(kAllLanes, max, distance);
      if (place >= distance) max = fmaxf(max, below);
    }
    const float before = __shfl_up_sync(kAllLanes, max, 1);
    const SpanWeights my_weights = Softmax{place > 0 ? before : total.max}.Absorb(mine, args.scale);
    total.max = from(count - 1, max);
    WaitForCopies<0>();
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const SpanWeights weights{from(i, my_weights.left), from(i, my_weights.right)};
      total.denominator = weights.Merge(total.denominator, from(i, mine.denominator));
#pragma unroll
      for (int n = 0; n < kQuads; ++n) {
        const Quad span = shared.numerators[i][n][Thread()];
#pragma unroll
        for (int j = 0; j < kQuad; ++j) numerators[n][j] = weights.Merge(numerators[n][j], span[j]);
      }
    }
  }
  if (!exists) return;
  total = total.WithSink(args, head);
  auto* out = static_cast<Bf16*>(args.out.Address(member.token, head * args.head_dim));
#pragma unroll
  for (int n = 0; n < kQuads; ++n) {
#pragma unroll
    for (float& value : numerators[n].values) value = total.Output(value);
    if (col_of(n) < args.head_dim) StoreWholeQuad(out + col_of(n), numerators[n]);
  }
  if (col_of(0) == 0) total.StoreLogSumExp(args, params.results.heads, member.token, head);
}

// One thread takes a block's first work, or its next one.
__device__ __forceinline__ Work TakeWork(const PlannedParams& planned, bool first) {
  const Params& params = planned.params;
  const auto* plan = static_cast<const DecodePlanHeader*>(params.args.batch.plan);
  const int count = LoadEarly(&plan->items);
  const int works = count * params.blocks_per_item;
  const int index = first ? static_cast<int>(blockIdx.x) : TakeFromQueue(planned.queue, works);
  if (index >= works) return {};
  const auto* items = reinterpret_cast<const DecodeItem*>(plan + 1);
  const auto* members = reinterpret_cast<const DecodeMember*>(items + count);
  const DecodeItem item = LoadEarly(items + index / params.blocks_per_item);
  const int block = index % params.blocks_per_item;
  return {{item, members + item.first_member, Heads::Of(params, block)},
          block,
          first ? planned.prefetch_tiles / min(works, static_cast<int>(gridDim.x)) : 0,
          works <= static_cast<int>(gridDim.x)};
}

template <int kDim, int kHalves>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<kDim>)
    DecodeAttentionKernel(PlannedParams planned) {
  const Params& params = planned.params;
  auto& shared = *SharedMemory<PlannedShared<kDim>>();
  const bool takes_work = Thread() == kTileThreads - 1;  // It never counts for a member.
  if (takes_work) shared.works[0] = TakeWork(planned, /*first=*/true);
  __syncthreads();
  if (shared.works[0].group.item.members == 0) return AwaitEarlierKernels();

  for (int turn = 0; shared.works[turn].group.item.members > 0; turn ^= 1) {
    const Work& work = shared.works[turn];
    const Group& group = work.group;
    const DecodeItem& item = group.item;
    if (item.members == 1) {
      const KeyRange keys{item.first.first_block, item.first_key,
                          min(item.first.num_keys, item.end_key)};
      AttendAlone<kDim, kHalves>(params, item.first, group.heads, keys, work.prefetch_tiles,
                                 shared.sequence);
      // A short sequence ends sooner without fetching the code below.
      if (work.only && item.first.first_slot == kNoSlot) return;
    } else {
      AttendTogether(params, group, work.prefetch_tiles, shared.group);
    }

    __syncthreads();
    if (takes_work) {
      shared.works[turn ^ 1] = TakeWork(planned, /*first=*/false);
    } else if (Thread() < item.members) {
      const DecodeMember member = group.MemberAt(Thread());
      shared.merges[Thread()] =
          member.first_slot != kNoSlot &&
          CountArrival(planned.arrivals + member.first_slot * params.blocks_per_item + work.block,
                       CeilDiv(member.num_keys, kKeySpan));
    }
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < item.members; ++index) {
      if (!shared.merges[index]) continue;
      const Heads heads = group.heads;
#pragma unroll 1
      for (int first = 0; first < heads.count; first += kTileThreads / kMergeThreads) {
        const int row = first + static_cast<int>(threadIdx.x / kMergeThreads);
        MergeRow<kDim>(params, group.MemberAt(index), heads.first + min(row, heads.count - 1),
                       row < heads.count, shared.merge);
      }
    }
    __syncthreads();  // The next work's copies take the place of a slow warp's merge.
  }
}

}  // namespace
}  // namespace decode

void DecodeAttentionBf16(Stream& stream, const AttentionArgs& args) {
  const auto params = decode::Params::Of(stream, args);
  uint32_t* counters = stream.workspace().counters;
  const int64_t works = int64_t{args.batch.num_sequences} * params.blocks_per_item *
                        (1 + (args.batch.max_keys - 1) / kKeySpan);
  const int64_t tile_bytes = int64_t{2} * kKeyTile * args.head_dim * SizeOf(DType::kBf16);
  // The loads of the kernel before wait behind a prefetch, so it is kept small.
  const auto prefetch_tiles = static_cast<int>(stream.gpu().Info().l2_bytes / 8 / tile_bytes);

  params.Dispatch([&]<int kDim, int kHalves>() {
    constexpr size_t kSharedBytes = sizeof(decode::PlannedShared<kDim>);
    static_assert(kSharedBytes <= kPortableSharedBytes);
    const int resident = ResidentBlocks(stream, kDim);
    stream.Launch(
        kDim > kUsualHeadDim ? "DecodeAttention/wide" : "DecodeAttention",
        decode::DecodeAttentionKernel<kDim, kHalves>,
        LaunchShape{.blocks = static_cast<int>(std::min<int64_t>(works, resident)),
                    .threads = kTileThreads,
                    .shared_bytes = kSharedBytes},
        decode::PlannedParams{params, counters, counters + kSlotCounters, prefetch_tiles});
  });
}

}  // namespace lockstep::cuda
