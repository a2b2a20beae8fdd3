// LayerNorm, a warp a row. The rows that models give it are one head wide.
//
// Order: the mean is a warp sum, and the variance one of fused multiply-adds.
// Rounding: fp32, with the weight and the bias in one fused multiply-add, then to the output type.
// Free to vary: which warp has which row.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/rms_norm.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRowsPerBlock = 4;

template <typename T>
__global__ void __launch_bounds__(kRowsPerBlock* kWarpSize) LayerNormKernel(LayerNormArgs args) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x) * kRowsPerBlock + Warp();
  if (row >= args.x.rows) return;
  const int width = args.x.cols;
  const T* values = static_cast<const T*>(args.x.Address(row));
  const float mean = WarpSum(values, width, [](float x, float sum) { return sum + x; }) /
                     static_cast<float>(width);
  const float squares =
      WarpSum(values, width, [&](float x, float sum) { return AddSquare()(x - mean, sum); });
  const float inverse = InverseRms(squares, width, args.epsilon);
  __syncwarp();  // `out` may be x, and a lane writes what others have read.

  for (int col = Lane() * kQuad; col < width; col += kWarpSize * kQuad) {
    const Quad weight = LoadQuad(args.weight, col, width);
    const Quad bias = LoadQuad(args.bias, col, width);
    Quad x = LoadQuad(args.x, row, col, width);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) x[i] = fmaf((x[i] - mean) * inverse, weight[i], bias[i]);
    StoreQuad(args.out, row, col, width, x);
  }
}

}  // namespace

void LayerNorm(Stream& stream, const LayerNormArgs& args) {
  stream.Launch("LayerNorm",
                args.x.dtype == DType::kBf16 ? LayerNormKernel<Bf16> : LayerNormKernel<float>,
                LaunchShape{.blocks = CeilDiv(args.x.rows, kRowsPerBlock),
                            .threads = kRowsPerBlock * kWarpSize},
                args);
}

}  // namespace lockstep::cuda
