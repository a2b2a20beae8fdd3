// The log-probs of one token in each row and of its likeliest tokens.
//
// Order: the maximum has none. The exponentials are a warp sum, whose chunks the warps share.
// Rounding: that of fp32 alone.
// Free to vary: the number of warps, and of blocks that share a row's chunks.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/logit_rows.cuh"

namespace lockstep::cuda {
namespace {

struct Params {
  LogProbsArgs args;
  float* chunk_sums;  // [row][chunk], if rows have several parts
  uint32_t* arrivals;
};

struct Shared {
  uint32_t arrives_last;
  float warp_maxima[kMaxWarps];
  Candidate warp_best[2][kMaxWarps];  // used in turn, so that a round needs one barrier
};

// The best of this thread's tokens that rank below `above`.
template <typename T>
__device__ __forceinline__ Candidate NextBest(const T* logits, int vocabulary, Candidate above) {
  Candidate best;
  ForEach<8>(logits, Thread(), vocabulary, Threads(), [&](int token, float logit) {
    const uint32_t key = OrderKey(logit);
    if (key < above.key || (key == above.key && token > static_cast<int>(above.index))) {
      best.Consider(key, token);
    }
  });
  return best;
}

// The token's place in that order, from 1. One warp counts, so that it needs no barrier.
template <typename T>
__device__ __forceinline__ int32_t PlaceOf(int32_t own, const T* logits, int vocabulary) {
  if (own == kNoToken) return 0;
  const uint32_t own_key = OrderKey(ToFloat(logits[own]));
  uint32_t ahead = 0;
  ForEach<8>(logits, Lane(), vocabulary, kWarpSize, [&](int token, float logit) {
    const uint32_t key = OrderKey(logit);
    ahead += key > own_key || (key == own_key && token < own);
  });
  return static_cast<int32_t>(__reduce_add_sync(kAllLanes, ahead)) + 1;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) LogProbsKernel(Params params) {
  AwaitEarlierKernels();
  const LogProbsArgs& args = params.args;
  const int row = static_cast<int>(blockIdx.x);
  const int vocabulary = args.logits.cols;
  const T* logits = static_cast<const T*>(args.logits.Address(row));
  const float temperature = args.temperatures[row];
  Shared& shared = *SharedMemory<Shared>();
  auto* chunk_sums = reinterpret_cast<float*>(&shared + 1);

  // Rounded division keeps the order, so the maximum may be divided last. Adding +0 settles which
  // of two zeros it is.
  const float max = RowMax(logits, vocabulary, shared.warp_maxima) / temperature + 0.0f;
  const auto shifted = [&](float logit) { return logit / temperature - max; };

  const int chunks = CeilDiv(vocabulary, kSumChunk);
  float* sums = Parts() > 1 ? params.chunk_sums + row * chunks : chunk_sums;
  for (int chunk = Warp() * Parts() + Part(); chunk < chunks; chunk += Warps() * Parts()) {
    const float sum = ChunkSum<16>(logits, vocabulary, chunk, [&](float logit, float partial) {
      return partial + Exp(shifted(logit));
    });
    if (Lane() == 0) sums[chunk] = sum;
  }
  if (Parts() > 1) {
    if (!ArrivesLast(params.arrivals + row, Parts(), &shared.arrives_last)) return;
    for (int chunk = Thread(); chunk < chunks; chunk += Threads()) chunk_sums[chunk] = sums[chunk];
  }
  __syncthreads();
  if (Warp() > 0 && args.top == 0) return;
  float total = 0;
#pragma unroll 8
  for (int chunk = 0; chunk < chunks; ++chunk) total += chunk_sums[chunk];

  const auto logprob = [&](int token) { return shifted(ToFloat(logits[token])) - Log(total); };
  if (Thread() == 0) {
    args.out[row] = args.token_ids[row] == kNoToken ? NAN : logprob(args.token_ids[row]);
  }
  if (args.ranks != nullptr && Warp() == 0) {
    const int32_t place = PlaceOf(args.token_ids[row], logits, vocabulary);
    if (Lane() == 0) args.ranks[row] = place;
  }
  if (args.top == 0) return;

  // Each thread offers its best token, and the winner of a round finds its next.
  Candidate mine = NextBest(logits, vocabulary, {.key = 0xffffffffu});
  for (int i = 0; i < args.top; ++i) {
    if (BlockBest(mine, shared.warp_best[i % 2]).index != mine.index) continue;
    args.top_ids[row * args.top + i] = static_cast<int32_t>(mine.index);
    args.top_out[row * args.top + i] = logprob(static_cast<int>(mine.index));
    mine = NextBest(logits, vocabulary, mine);
  }
}

}  // namespace

void LogProbs(Stream& stream, const LogProbsArgs& args) {
  const int vocabulary = args.logits.cols;
  const size_t sum_bytes = sizeof(float) * CeilDiv(vocabulary, kSumChunk);
  const Workspace& workspace = stream.workspace();
  stream.Launch("LogProbs",
                args.logits.dtype == DType::kBf16 ? LogProbsKernel<Bf16> : LogProbsKernel<float>,
                LaunchShape{.blocks = args.logits.rows,
                            .blocks_y = PartsOfRow(stream, args.logits, sum_bytes),
                            .threads = ThreadsFor(vocabulary, kSumChunk),
                            .shared_bytes = sizeof(Shared) + sum_bytes},
                Params{args, static_cast<float*>(workspace.data), workspace.counters});
}

}  // namespace lockstep::cuda
