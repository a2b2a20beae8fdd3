// RMSNorm over runs of a row, with or without a gate.
//
// Order: the squares are a warp sum of fused multiply-adds.
// Rounding: x / rms is rounded to the type of x, unless high_precision. Its product by the weight
//   is rounded to the output type.
//   Without a weight it is 1 / rms that takes the type of x. A gate multiplies the rounded result.
// Free to vary: whether a run has a warp or a block.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/rms_norm.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRunsPerBlock = 4;
constexpr int kWidestBlock = 512;

struct NormParams {
  RmsNormArgs args;
  Matrix gate;  // absent if it has no columns
};

// A run of one chunk, such as a head, has a warp. A longer one has the block.
template <typename T, bool kByBlock>
__global__ void __launch_bounds__(kWidestBlock) RmsNormKernel(NormParams params) {
  AwaitEarlierKernels();
  const RmsNormArgs& args = params.args;
  const int row = static_cast<int>(blockIdx.x);
  const int first =
      static_cast<int>(kByBlock ? blockIdx.y : blockIdx.y * Warps() + Warp()) * args.width;
  if (first >= args.x.cols) return;

  const T* run = static_cast<const T*>(args.x.Address(row, first));
  float squares;
  if constexpr (kByBlock) {
    squares = WarpSumByBlock(run, args.width, SharedMemory<float>(), AddSquare());
  } else {
    squares = WarpSum(run, args.width, AddSquare());
    __syncwarp();  // `out` may be x, and a lane writes what others have read.
  }
  const float inverse = InverseRms(squares, args.width, args.epsilon);

  const DType inner = args.high_precision ? DType::kF32 : args.x.dtype;
  const int end = first + args.width;
  const int step = (kByBlock ? Threads() : kWarpSize) * kQuad;
  for (int col = (kByBlock ? Thread() : Lane()) * kQuad; col < args.width; col += step) {
    Quad x = LoadQuad(args.x, row, first + col, end);
    if (args.weight != nullptr) {
      x = Normalized(x, LoadQuad(args.weight, col, args.width), inverse, inner);
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) x[i] *= RoundTo(inner, inverse);
    }
    if (params.gate.cols > 0) {
      const Quad gate = LoadQuad(params.gate, row, first + col, end);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) x[i] = RoundTo(args.out.dtype, x[i]) * Silu(gate[i]);
    }
    StoreQuad(args.out, row, first + col, end, x);
  }
}

template <typename T>
void Launch(Stream& stream, const NormParams& params) {
  const RmsNormArgs& args = params.args;
  const bool gated = params.gate.cols > 0;
  const int runs = args.x.cols / args.width;
  if (args.width <= kSumChunk) {
    stream.Launch(gated ? "GatedNorm/warp" : "RmsNorm/warp", RmsNormKernel<T, false>,
                  LaunchShape{.blocks = args.x.rows,
                              .blocks_y = CeilDiv(runs, kRunsPerBlock),
                              .threads = ThreadsFor(runs, 1, kRunsPerBlock)},
                  params);
  } else {
    stream.Launch(gated ? "GatedNorm/block" : "RmsNorm/block", RmsNormKernel<T, true>,
                  LaunchShape{.blocks = args.x.rows,
                              .blocks_y = runs,
                              .threads = ThreadsFor(args.width, 2 * kQuad * kWarpSize,
                                                    kWidestBlock / kWarpSize),
                              .shared_bytes = sizeof(float) * CeilDiv(args.width, kSumChunk)},
                  params);
  }
}

}  // namespace

void RmsNorm(Stream& stream, const RmsNormArgs& args) {
  (args.x.dtype == DType::kBf16 ? Launch<Bf16> : Launch<float>)(stream, {args, {}});
}

void GatedNorm(Stream& stream, const GatedNormArgs& args) {
  const RmsNormArgs norm{args.x,  args.weight, args.width, args.epsilon, /*high_precision=*/false,
                         args.out};
  (args.x.dtype == DType::kBf16 ? Launch<Bf16> : Launch<float>)(stream, {norm, args.gate});
}

}  // namespace lockstep::cuda
