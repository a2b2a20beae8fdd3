// Merges a LoRA adapter into a weight. A block takes a tile of one group's matrix, and brings the
// factors through shared memory. It uses no tensor cores, so that every device gives the same bits.
//
// Order: one accumulator an output, which runs upward along the rank.
// Rounding: fused multiply-adds in fp32, then to the output type.
// Free to vary: the sizes of the tile.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kLoraWarps = 4;
constexpr int kLoraRowsPerWarp = 8;
constexpr int kLoraRows = kLoraWarps * kLoraRowsPerWarp;
constexpr int kLoraCols = kWarpSize * kQuad;
constexpr int kRankStep = kWarpSize;

struct LoraFactors {
  float up[kLoraRows][kRankStep];
  Quad down[kRankStep][kWarpSize];
};

__global__ void __launch_bounds__(kLoraWarps* kWarpSize) MergeLoraKernel(MergeLoraArgs args) {
  AwaitEarlierKernels();
  auto& [up, down] = *SharedMemory<LoraFactors>();

  const int rank = args.up.cols;
  const int outputs = args.out.rows / args.groups;
  const int tiles = CeilDiv(outputs, kLoraRows);
  const int group = static_cast<int>(blockIdx.x) / tiles;
  const int in_tile = Warp() * kLoraRowsPerWarp;
  const int in_group = static_cast<int>(blockIdx.x) % tiles * kLoraRows + in_tile;
  const int first = group * outputs + in_group;
  const int rows = outputs - in_group;
  const int col = static_cast<int>(blockIdx.y) * kLoraCols + Lane() * kQuad;

  Quad sums[kLoraRowsPerWarp] = {};
  for (int start = 0; start < rank; start += kRankStep) {
    const int steps = min(kRankStep, rank - start);
#pragma unroll
    for (int row = 0; row < kLoraRowsPerWarp; ++row) {
      const bool exists = row < rows && Lane() < steps;
      up[in_tile + row][Lane()] = exists ? args.up.Get(first + row, start + Lane()) : 0.0f;
    }
    for (int k = Warp(); k < steps; k += kLoraWarps) {
      down[k][Lane()] = LoadQuad(args.down, group * rank + start + k, col, args.out.cols);
    }
    __syncthreads();
    for (int k = 0; k < steps; ++k) {
      const Quad factor = down[k][Lane()];
#pragma unroll
      for (int row = 0; row < kLoraRowsPerWarp; ++row) {
        const float other = up[in_tile + row][k];
#pragma unroll
        for (int i = 0; i < kQuad; ++i) sums[row][i] = fmaf(other, factor[i], sums[row][i]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int row = 0; row < kLoraRowsPerWarp; ++row) {
    if (row >= rows) break;
    Quad merged = LoadQuad(args.weight, first + row, col, args.out.cols);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (sums[row][i] != 0) merged[i] = fmaf(args.scale, sums[row][i], merged[i]);
    }
    StoreQuad(args.out, first + row, col, args.out.cols, merged);
  }
}

}  // namespace

void MergeLora(Stream& stream, const MergeLoraArgs& args) {
  stream.Launch("MergeLora", MergeLoraKernel,
                LaunchShape{.blocks = args.groups * CeilDiv(args.out.rows / args.groups, kLoraRows),
                            .blocks_y = CeilDiv(args.out.cols, kLoraCols),
                            .threads = kLoraWarps * kWarpSize,
                            .shared_bytes = sizeof(LoraFactors)},
                args);
}

}  // namespace lockstep::cuda
