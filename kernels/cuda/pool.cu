// Compresses each run of tokens into one entry, a thread a channel.
//
// Order: the softmax's denominator and the weighted values are each added from +0, by ascending
//   position.
// Rounding: each share of the softmax is rounded to the output type, and so are its product by
//   the value and the sum.
// Free to vary: which thread has which channel, and the KV blocks.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;

// A channel of the tokens that one softmax takes in: `earlier` of the run before, then its own run.
__device__ __forceinline__ float PoolChannel(const PoolArgs& args, const int* rows, int earlier,
                                             int channel) {
  const int count = earlier + args.entries.ratio;
  const int own_col = args.gates.cols - args.out.cols + channel;
  const auto col_of = [&](int i) { return i < earlier ? channel : own_col; };
  const auto gate_of = [&](int i) {
    const int place = i < earlier ? i : i - earlier;
    return args.gates.Get(rows[i], col_of(i)) + args.bias[place * args.gates.cols + col_of(i)];
  };

  float max = -kInfinity;
#pragma unroll 4
  for (int i = 0; i < count; ++i) max = fmaxf(max, gate_of(i));
  float total = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) total += Exp(gate_of(i) - max);
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float value = args.values.rows.Get(rows[i], col_of(i));
    sum += RoundTo(args.out.dtype, value * RoundTo(args.out.dtype, Exp(gate_of(i) - max) / total));
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) PoolKernel(PoolArgs args) {
  AwaitEarlierKernels();
  const int token = static_cast<int>(blockIdx.x);
  const int channel = static_cast<int>(blockIdx.y) * kThreads + Thread();
  const int ratio = args.entries.ratio;
  const int end = args.places.positions[token] + 1;
  const int first = end - ratio;
  const bool ends_run = end % ratio == 0;
  if (channel == 0) {
    args.first_positions[token] = ends_run ? first : 0;
    args.entry_rows[token] =
        ends_run ? args.entries.RowOf(args.places, token, first / ratio) : kNoRow;
  }

  const int earlier = args.gates.cols > args.out.cols && first > 0 ? ratio : 0;
  int* rows = SharedMemory<int>();
  if (ends_run) {
    for (int i = Thread(); i < earlier + ratio; i += kThreads) {
      rows[i] = args.values.RowOf(args.places, token, first - earlier + i);
    }
    __syncthreads();
  }
  if (channel >= args.out.cols) return;
  args.out.Set(token, channel, ends_run ? PoolChannel(args, rows, earlier, channel) : 0.0f);
}

}  // namespace

void Pool(Stream& stream, const PoolArgs& args) {
  stream.Launch("Pool", PoolKernel,
                LaunchShape{.blocks = args.out.rows,
                            .blocks_y = CeilDiv(args.out.cols, kThreads),
                            .threads = kThreads,
                            .shared_bytes = sizeof(int) * 2 * args.entries.ratio},
                args);
}

}  // namespace lockstep::cuda
