// The epilogue of gemm_wgmma.cu. A consumer's accumulators are transposed, with a row of `out` down
// each column. They pass through shared memory, some rows at a time, so that rows are stored whole.
#pragma once

#include <cstdint>

#include "kernels/cuda/gemm_wgmma.cuh"

namespace lockstep::cuda::wgmma {

__device__ __forceinline__ float ValueOf(const Chunk& chunk, int index) {
  const uint32_t pair = chunk.words[index / 2];
  return FloatOf(index % 2 == 0 ? pair << 16 : pair & 0xffff0000u);
}

// The tensor cores are idle meanwhile, so the usual case avoids SwiGluOf's branches, for its bits.
__device__ __forceinline__ Chunk SwiGluOfChunks(const Gemm& gemm, const Chunk gate,
                                                const Chunk up) {
  float least = 1, greatest = 1;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) {
    least = fminf(least, fabsf(ValueOf(gate, i)));
    greatest = fmaxf(greatest, fabsf(ValueOf(gate, i)));
  }
  Chunk out;
  if (gemm.form == SwiGluForm::kSilu && gemm.limit == kInfinity && least > 0x1p-60f &&
      greatest < 40) {
    const auto silu = [&](int i) {
      return DivideOrdinary(ValueOf(gate, i), 1.0f + Exp(-ValueOf(gate, i)));
    };
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) {
      out.words[i / 2] = MultiplyBf16(PackBf16(silu(i), silu(i + 1)), up.words[i / 2]);
    }
    return out;
  }
  const auto result = [&](int i) {
    return SwiGluOf(ValueOf(gate, i), ValueOf(up, i), gemm.limit, gemm.form, DType::kBf16);
  };
#pragma unroll
  for (int i = 0; i < kChunkValues; i += 2) out.words[i / 2] = PackBf16(result(i), result(i + 1));
  return out;
}

// One consumer's share of a tile.
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Params& params, const OutputTile& tile, int consumer,
                                      WeightRoom& room)
      : params_(params),
        gemm_(params.gemm),
        tile_(tile),
        first_col_(tile.first_col + consumer * ConsumerCols(params.gemm)),
        room_(room) {}

  // Requires that this warp's Wgmma have ended.
  __device__ __forceinline__ void Store(Sums& sums) const {
    if (first_col_ >= gemm_.weight.rows) return;
    AddBias(sums[0], gemm_.bias, first_col_);
    AddBias(sums[1], gemm_.gated() ? gemm_.up_bias : gemm_.bias,
            gemm_.gated() ? first_col_ : first_col_ + kBox);
    if (params_.stores_chunks) {
      InRounds<WeightRoom::kBf16Rows, 3>([&](int first) { PutRounded(sums, first); },
                                         [&](int first, int rows) { StoreChunks(first, rows); });
    } else {
      InRounds<WeightRoom::kF32Rows, 1>([&](int first) { PutSums(sums, first); },
                                        [&](int first, int rows) { StoreQuads(first, rows); });
    }
  }

 private:
  __device__ __forceinline__ int warp() const { return thread_ / kWarpSize; }
  __device__ __forceinline__ int lane() const { return thread_ % kWarpSize; }

  // Of c[2 half], within its box.
  __device__ __forceinline__ int ColInBox(int half) const {
    return 16 * warp() + lane() / 4 + 8 * half;
  }

  // `put` names registers, so it is always unrolled. With the rounds unrolled too, `take` can use
  // those that are done with.
  template <int kRows, int kUnroll, typename Put, typename Take>
  __device__ __forceinline__ void InRounds(Put put, Take take) const {
#pragma unroll kUnroll
    for (int first = 0; first < kWgmmaTile.rows; first += kRows) {
      if (first >= tile_.rows) break;
      SyncWarpgroup();
#pragma unroll
      for (int each = 0; each < kWgmmaTile.rows; each += kRows) {
        if (each == first) put(each);
      }
      SyncWarpgroup();
      take(first, min(kRows, tile_.rows - first));
    }
  }

  __device__ __forceinline__ void AddBias(WgmmaSums& sums, const float* bias, int first) const {
    if (bias == nullptr) return;
    bias += tile_.group * gemm_.groups.bias_stride;
    const int last = gemm_.weight.rows - 1;
    const float biases[] = {bias[min(first + ColInBox(0), last)],
                            bias[min(first + ColInBox(1), last)]};
#pragma unroll
    for (int i = 0; i < kWgmmaTile.rows / 2; ++i) sums[i] += biases[i / 2 % 2];
  }

  __device__ __forceinline__ int OutCol(int col) const {
    return tile_.group * gemm_.diagonal.out_step + col;
  }

  __device__ __forceinline__ void PutRounded(const Sums& sums, int first) const {
    const int chunk = lane() / 16 * kLineChunks + 2 * warp() + lane() / 8 % 2;
    Chunk* const start = room_.rounded.At(lane() % 8, chunk);
#pragma unroll
    for (int row = 0; row < WeightRoom::kBf16Rows; row += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = (first + row) / 2 + j % 2 * 2;
        pairs[j] = PackBf16(sums[j / 2][i], sums[j / 2][i + 1]);
      }
      StoreMatricesTransposed(start + row * kBoxes * kLineChunks, pairs);
    }
  }

  __device__ __forceinline__ void StoreChunks(int first, int rows) const {
    if (gemm_.gated()) {
      ForEachChunk<kLineChunks, 1>(first, rows, [&](const Chunk* gate) {
        return SwiGluOfChunks(gemm_, gate[0], gate[kLineChunks]);
      });
    } else {
      ForEachChunk<kBoxes * kLineChunks, 4>(first, rows, [](const Chunk* sums) { return *sums; });
    }
  }

  // Stores result(its place in the room) for each of this thread's chunks, kBatch at a time.
  template <int kRowChunks, int kBatch, typename Result>
  __device__ __forceinline__ void ForEachChunk(int first, int rows, Result result) const {
    constexpr int kStep = kGroupThreads / kRowChunks;
    const int chunk = thread_ % kRowChunks;
    const int col = first_col_ + chunk * kChunkValues;
    if (col >= gemm_.weight.rows) return;
    int row = thread_ / kRowChunks;
    const Chunk* from = room_.rounded.At(row, chunk);
    Bf16* to = static_cast<Bf16*>(gemm_.out.data) +
               ((tile_.first_row + first + row) * gemm_.out.stride + OutCol(col));
#pragma unroll 1
    for (; row < rows; row += kBatch * kStep) {
      Chunk batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += kStep * kBoxes * kLineChunks) {
        batch[i] = result(from);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += kStep * gemm_.out.stride) {
        if (row + i * kStep < rows) *reinterpret_cast<Chunk*>(to) = batch[i];
      }
    }
  }

  // Runs of eight are permuted by the pair of rows, which spreads a fragment over the banks.
  __device__ __forceinline__ float* SumAt(int row, int col) const {
    return &room_.sums[row][col ^ (row / 2 % 4 * 8)];
  }

  __device__ __forceinline__ void PutSums(const Sums& sums, int first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* const start = SumAt(lane() % 4 * 2, ColInBox(half));
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
#pragma unroll
        for (int i = 0; i < WeightRoom::kF32Rows / 4; ++i) {
          const int row = i / 2 * 8;
          start[(row + i % 2) * WeightRoom::kCols + box * kBox] =
              sums[box][(first + row) / 2 + 2 * half + i % 2];
        }
      }
    }
  }

  __device__ __forceinline__ void StoreQuads(int first, int rows) const {
    const int row_quads = ConsumerCols(gemm_) / kQuad;
    const int col = thread_ % row_quads * kQuad;
    const DType dtype = gemm_.out.dtype;
#pragma unroll 1
    for (int row = thread_ / row_quads; row < rows; row += kGroupThreads / row_quads) {
      Quad out = LoadWholeQuad(SumAt(row, col));
      if (gemm_.gated()) {
        const Quad up = LoadWholeQuad(SumAt(row, kBox + col));
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          out[i] = SwiGluOf(RoundTo(dtype, out[i]), RoundTo(dtype, up[i]), gemm_.limit, gemm_.form,
                            dtype);
        }
      }
      StoreQuad(gemm_.out, tile_.first_row + first + row, OutCol(first_col_ + col),
                OutCol(gemm_.weight.rows), out);
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  const OutputTile& tile_;
  int first_col_;
  WeightRoom& room_;
  int thread_ = ThreadInWarpgroup();
};

}  // namespace lockstep::cuda::wgmma
