// How a consumer of gemm_wgmma.cu multiplies one slice of K, for each format of the weights.
//
// Start may leave wgmma running until Finish. It calls `vacate` once those of the slice before have
// ended.
#pragma once

#include <cstdint>

#include "kernels/cuda/dequantize.cuh"
#include "kernels/cuda/gemm_wgmma.cuh"
#include "kernels/cuda/quantized_layout.h"

namespace lockstep::cuda::wgmma {

inline constexpr int kStepChunks = 16 / kChunkValues;  // of bf16, in a k16 step

// The matrix descriptor of rows of 128 swizzled bytes. Adding 1 moves it along them by a chunk.
__device__ __forceinline__ uint64_t Describe(const void* rows) {
  constexpr uint64_t kEightRowsApart = uint64_t{8 * kLineChunks} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRowsApart | SharedAddress(rows) / sizeof(Chunk) % (1 << 14);
}

class ByBf16 {
 public:
  static constexpr GemmTile kTile = kWgmmaTile;

  __device__ __forceinline__ ByBf16(const Gemm& /*gemm*/, const OutputTile& /*tile*/, int consumer)
      : consumer_(consumer) {}

  template <int kN, typename Vacate>
  __device__ __forceinline__ void Start(const Stage& stage, int /*slice*/, Sums& sums,
                                        Vacate vacate) const {
    const uint64_t weights = Describe(&stage.weights[consumer_]);
    const uint64_t x = Describe(&stage.x);
    FenceWgmma();
#pragma unroll
    for (int chunk = 0; chunk < kLineChunks; chunk += kStepChunks) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        Wgmma<kN>(sums[box], weights + box * kBox * kLineChunks + chunk, x + chunk);
      }
    }
    CommitWgmma();
    WaitForWgmma<1>();
    vacate();
  }

  __device__ __forceinline__ void Finish() const { WaitForWgmma<0>(); }

 private:
  int consumer_;
};

// Hopper converts E4M3 in hardware, NaN included, which halves the instructions.
struct HopperE4m3 : E4m3 {
  static __device__ __forceinline__ void Dequantize(uint32_t word, uint32_t factor,
                                                    uint32_t (&pairs)[2]) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      float low, high;
      ConvertE4m3(word, 1 - pair, low, high);
      pairs[pair] = PackBf16(low * FloatOf(factor), high * FloatOf(factor));
    }
  }
};

// A warp dequantises its rows into registers, a run of K at a time. There is no room for a second
// run, so the consumers take turns: one dequantises while the other multiplies.
template <typename Format>
class ByCodes {
 public:
  static constexpr GemmTile kTile = kQuantizedWgmmaTile;

  // Four lanes share four rows, two in each box, and each lane loads the scales of one.
  __device__ __forceinline__ ByCodes(const Gemm& gemm, const OutputTile& tile, int consumer)
      : weight_(gemm.weight), consumer_(consumer), block_end_(weight_.quantization.block_cols) {
    const int box = thread_ / 2 % 2;
    const int row = tile.first_col + consumer * ConsumerCols(gemm) +
                    (gemm.gated() ? 0 : box * kBox) + thread_ / kWarpSize * 16 + thread_ % 2 * 8 +
                    thread_ % kWarpSize / 4;
    const void* matrix =
        gemm.gated() && box == 1 ? gemm.up.GroupData(tile.group) : weight_.GroupData(tile.group);
    const int scale_row = min(row, weight_.rows - 1) / weight_.quantization.block_rows;
    scale_ = reinterpret_cast<const Scale*>(static_cast<const char*>(matrix) +
                                            QuantizedLayout::Of(weight_).ScaleRow(scale_row));
    LoadScales(0);
  }

  template <int kN, typename Vacate>
  __device__ __forceinline__ void Start(const Stage& stage, int slice, Sums& sums, Vacate vacate) {
    vacate();
    const uint64_t x = Describe(&stage.x);
    uint32_t factors[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) factors[run] = Format::FactorOf(scales_[run]);
    LoadScales(slice + 1);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t a[kRunSteps][kBoxes][4];
      Dequantize(stage.weights[consumer_], slice, run, factors[run], a);
      FenceWgmma();
#pragma unroll
      for (int step = 0; step < kRunSteps; ++step) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          Wgmma<kN>(sums[box], a[step][box], x + (run * kRunSteps + step) * kStepChunks);
        }
      }
      CommitWgmma();
      WaitForWgmma<0>();
    }
  }

  __device__ __forceinline__ void Finish() const {}

 private:
  using Scale = typename Format::Scale;

  // A run has one scale in each row.
  static constexpr int kRuns = kBox / kMxBlock;
  static constexpr int kRunSteps = kMxBlock / 16;
  static constexpr int kChunkSteps = 8 / Format::kBits;
  static constexpr int kRunChunks = kRunSteps / kChunkSteps;

  // Requires that slices come in order. Beyond K it repeats the last scale.
  __device__ __forceinline__ void LoadScales(int slice) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const bool enters_block = min(slice * kBox + run * kMxBlock, weight_.cols - 1) >= block_end_;
      block_end_ += enters_block ? weight_.quantization.block_cols : 0;
      scale_ += enters_block ? 1 : 0;
      scales_[run] = *scale_;
    }
  }

  // The chunk that this lane points ldmatrix at, which then loads both boxes.
  __device__ __forceinline__ const Chunk* CodesAt(const WeightRoom& room, int chunk) const {
    constexpr int kRowChunks = kRuns * kRunChunks;
    const int row = thread_ / kWarpSize * 16 + thread_ % 16;
    const int line = row * kRowChunks / kLineChunks;
    return room.boxes[thread_ / 16 % 2] + row * kRowChunks + (chunk ^ (line % kRowChunks));
  }

  __device__ __forceinline__ void Dequantize(const WeightRoom& room, int slice, int run,
                                             uint32_t lanes_factor,
                                             uint32_t (&a)[kRunSteps][kBoxes][4]) const {
    uint32_t factors[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      factors[row] = __shfl_sync(kAllLanes, lanes_factor, (thread_ & 28) + row);
    }
#pragma unroll
    for (int chunk = 0; chunk < kRunChunks; ++chunk) {
      uint32_t codes[4];
      LoadMatrices(codes, CodesAt(room, run * kRunChunks + chunk));
      // The zeros beyond K must not meet an infinite scale.
      const bool within_k = slice * kBox + run * kMxBlock + chunk * kChunkSteps * 16 < weight_.cols;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        uint32_t pairs[2 * kChunkSteps];
        Format::Dequantize(codes[row], within_k ? factors[row] : 0, pairs);
#pragma unroll
        for (int i = 0; i < 2 * kChunkSteps; ++i) {
          a[chunk * kChunkSteps + i / 2][row / 2][i % 2 * 2 + row % 2] = pairs[i];
        }
      }
    }
  }

  const Weight& weight_;
  int consumer_;
  int thread_ = ThreadInWarpgroup();
  const Scale* scale_;   // the latest that was loaded
  int block_end_;        // the column at which it ends
  Scale scales_[kRuns];  // of the next slice
};

}  // namespace lockstep::cuda::wgmma
