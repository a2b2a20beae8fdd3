// Multiplies a row by the sigmoid of a gate, which is given for each element or computed for the
// whole row.
//
// Order: a row's gate is a warp sum of fused multiply-adds.
// Rounding: that sum, the sigmoid and the product are each rounded to the output type.
// Free to vary: the number of warps.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWidestBlock = 512;

__device__ __forceinline__ float Opening(float gate, DType dtype) {
  return RoundTo(dtype, Sigmoid(gate));
}

__global__ void GateElementsKernel(SigmoidGateArgs args) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int col = QuadOfThread() * kQuad;
  const int width = args.out.cols;
  if (col >= width) return;
  Quad x = LoadQuad(args.x, row, col, width);
  const Quad gate = LoadQuad(args.gate, row, col, width);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) x[i] *= Opening(gate[i], args.out.dtype);
  StoreQuad(args.out, row, col, width, x);
}

// One chunk of gate . weight. Its loads are all in flight together.
template <typename T>
__device__ __forceinline__ float ChunkDot(const T* gate, const float* weight, int width,
                                          int chunk) {
  constexpr int kTerms = kSumChunk / kWarpSize;
  const int first = chunk * kSumChunk + Lane();
  T gates[kTerms];
  float weights[kTerms];
#pragma unroll
  for (int i = 0; i < kTerms; ++i) {
    const int col = min(first + i * kWarpSize, width - 1);
    gates[i] = gate[col];
    weights[i] = weight[col];
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kTerms; ++i) {
    if (first + i * kWarpSize < width) sum = fmaf(ToFloat(gates[i]), weights[i], sum);
  }
  return Butterfly(sum);
}

template <typename T>
__global__ void __launch_bounds__(kWidestBlock) GateRowKernel(SigmoidGateArgs args) {
  AwaitEarlierKernels();
  const int row = static_cast<int>(blockIdx.x);
  const int width = args.out.cols;
  const T* gate = static_cast<const T*>(args.gate.Address(row));
  const float sum = SumChunksByBlock(args.gate.cols, SharedMemory<float>(), [&](int chunk) {
    return ChunkDot(gate, args.weight, args.gate.cols, chunk);
  });
  const float opening = Opening(RoundTo(args.out.dtype, sum), args.out.dtype);
  for (int col = Thread() * kQuad; col < width; col += Threads() * kQuad) {
    Quad x = LoadQuad(args.x, row, col, width);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) x[i] *= opening;
    StoreQuad(args.out, row, col, width, x);
  }
}

}  // namespace

void SigmoidGate(Stream& stream, const SigmoidGateArgs& args) {
  const int width = args.gate.cols;
  if (args.weight == nullptr) {
    return stream.Launch("SigmoidGate/elements", GateElementsKernel,
                         QuadGrid(args.out.rows, CeilDiv(width, kQuad)), args);
  }
  stream.Launch(
      "SigmoidGate/row", args.x.dtype == DType::kBf16 ? GateRowKernel<Bf16> : GateRowKernel<float>,
      LaunchShape{.blocks = args.out.rows,
                  .threads = ThreadsFor(width, 4 * kQuad * kWarpSize, kWidestBlock / kWarpSize),
                  .shared_bytes = sizeof(float) * CeilDiv(width, kSumChunk)},
      args);
}

}  // namespace lockstep::cuda
