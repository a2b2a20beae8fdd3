// Gated DeltaNet's depthwise convolution. A thread takes four channels of a tile of tokens.
//
// Order: a chain of fused multiply-adds from +0, the oldest input first.
// Rounding: the sum is rounded to the output type, and so is its silu.
// Free to vary: the tiles, and which thread has which channels.
//
// Only a sequence's first tile reads the state that it starts from. So that tile also makes the
// store that overwrites this state, whichever token it follows.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kTokens = 8;  // of a tile
constexpr int kThreads = 128;
constexpr int kUsualTaps = 4;
static_assert(kTokens >= kMaxConvTaps - 1, "a later tile must find all of its inputs in x");

struct ConvParams {
  CausalConvArgs args;
  int wave;
};

__device__ __forceinline__ Place FindTile(const RecurrentBatch& batch, int wave) {
  const auto tiles_of = [&](int i) {
    return batch.sequences[i].wave == wave ? CeilDiv(batch.sequences[i].tokens, kTokens) : 0;
  };
  const int item = static_cast<int>(blockIdx.x);
  if (batch.max_tokens > kTokens) return FindItem(item, batch.num_sequences, tiles_of);
  return tiles_of(item) > 0 ? Place{item, 0} : Place{};
}

// The token beyond the first tile whose store overwrites the sequence's start, or 0. A whole warp
// looks for it.
__device__ __forceinline__ int FindOverwriter(const RecurrentBatch& batch,
                                              const RecurrentSequence& sequence) {
  if (sequence.tokens <= kTokens || sequence.start == kNoRow || batch.stores == nullptr) return 0;
  int found = 0;
#pragma unroll 8
  for (int i = kTokens + Lane(); i < sequence.tokens; i += kWarpSize) {
    if (batch.stores[sequence.first_token + i] == sequence.start) found = i;
  }
  return __reduce_add_sync(kAllLanes, found);
}

// kTaps is the number of taps if that is kUsualTaps, and otherwise its limit. A shorter filter
// takes the last places of the arrays.
template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads) CausalConvKernel(ConvParams params) {
  AwaitEarlierKernels();
  constexpr int kPast = kTaps - 1;
  const CausalConvArgs& args = params.args;
  const Place tile = FindTile(args.batch, params.wave);
  if (tile.owner < 0) return;
  const RecurrentSequence sequence = args.batch.sequences[tile.owner];
  const int overwriter = tile.index == 0 ? FindOverwriter(args.batch, sequence) : 0;
  const int channels = args.x.cols;
  const int col = QuadOfThread() * kQuad;
  if (col >= channels) return;

  const int unused = kTaps == kUsualTaps ? 0 : kTaps - args.taps;
  const int first = sequence.first_token + tile.index * kTokens;
  const int count = min(kTokens, sequence.tokens - tile.index * kTokens);
  const auto input = [&](int token) {
    return LoadWholeQuad(static_cast<const T*>(args.x.Address(token, col)));
  };
  const auto state = [&](int row, int place) {
    return static_cast<T*>(args.states.Address(row, (place - unused) * channels + col));
  };

  Quad window[kPast + kTokens] = {};
#pragma unroll
  for (int i = 0; i < kPast; ++i) {
    if (i < unused) continue;
    if (tile.index > 0) {
      window[i] = input(first - kPast + i);
    } else if (sequence.start != kNoRow) {
      window[i] = LoadWholeQuad(state(sequence.start, i));
    }
  }
  int stores[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (i < count) window[kPast + i] = input(first + i);
    stores[i] = i < count && args.batch.stores != nullptr ? args.batch.stores[first + i] : kNoRow;
    if (tile.index > 0 && stores[i] == sequence.start) stores[i] = kNoRow;
  }
  float weights[kQuad][kTaps];
#pragma unroll
  for (int c = 0; c < kQuad; ++c) {
    const float* filter = args.weight + (col + c) * args.taps;
    const Quad whole = kTaps == kUsualTaps ? LoadQuad(filter, 0, kQuad) : Quad{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if constexpr (kTaps == kUsualTaps) {
        weights[c][tap] = whole[tap];
      } else {
        weights[c][tap] = tap < unused ? 0.0f : filter[tap - unused];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (i >= count) break;
    Quad out;
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (tap >= unused) sum = fmaf(weights[c][tap], window[i + tap][c], sum);
      }
      out[c] = Silu(RoundTo(args.out.dtype, sum));
    }
    StoreWholeQuad(static_cast<T*>(args.out.Address(first + i, col)), out);
    if (stores[i] == kNoRow) continue;
#pragma unroll
    for (int place = 0; place < kPast; ++place) {
      if (place >= unused) StoreWholeQuad(state(stores[i], place), window[i + 1 + place]);
    }
  }
  if (overwriter == 0) return;
  for (int place = unused; place < kPast; ++place) {
    StoreWholeQuad(state(sequence.start, place), input(first + overwriter + 1 - kPast + place));
  }
}

template <typename T>
void Launch(Stream& stream, const CausalConvArgs& args) {
  const RecurrentBatch& batch = args.batch;
  const int quads = args.x.cols / kQuad;
  const int threads = ThreadsFor(quads, kWarpSize, kThreads / kWarpSize);
  const int tiles = batch.num_sequences + (batch.max_tokens > kTokens ? args.x.rows / kTokens : 0);
  const LaunchShape shape{.blocks = tiles, .blocks_y = CeilDiv(quads, threads), .threads = threads};
  for (int wave = 0; wave < batch.waves; ++wave) {
    if (args.taps == kUsualTaps) {
      stream.Launch("CausalConv/4", CausalConvKernel<T, kUsualTaps>, shape, ConvParams{args, wave});
    } else {
      stream.Launch("CausalConv/any", CausalConvKernel<T, kMaxConvTaps>, shape,
                    ConvParams{args, wave});
    }
  }
}

}  // namespace

void CausalConv(Stream& stream, const CausalConvArgs& args) {
  (args.x.dtype == DType::kBf16 ? Launch<Bf16> : Launch<float>)(stream, args);
}

}  // namespace lockstep::cuda
