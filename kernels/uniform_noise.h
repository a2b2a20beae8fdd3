// Random weights as a pure function of their place, so that every backend makes the same ones.
#pragma once

#include <cstdint>

#include "kernels/views.h"

namespace lockstep {

struct UniformNoise {
  static constexpr int kRun = 4;  // neighbours in a row that one hash gives

  uint64_t seed = 0;
  float center = 0;
  float reach = 1;
  int skipped_rows = 0;  // Its row 0 is that row of the same noise.

  // The noise of a tensor's matrix `index`, from `row` on.
  UniformNoise Part(int index, int row) const {
    return {seed + (static_cast<uint64_t>(index) << 32), center, reach, skipped_rows + row};
  }

  // SplitMix64's finaliser.
  static LS_HOST_DEVICE uint64_t Mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
  }

  // bf16 values within `reach` of `center`, for the columns from `col`, a multiple of kRun.
  LS_HOST_DEVICE void Run(int row, int col, float (&values)[kRun]) const {
    const uint64_t bits =
        Mix(Mix(seed + 1) + (static_cast<uint64_t>(skipped_rows + row) << 32) + col);
    for (int i = 0; i < kRun; ++i) {
      const auto signed_part = static_cast<float>(static_cast<int16_t>(bits >> 16 * i));
      values[i] = FloatOf(BitsOf(center + reach * 0x1p-15f * signed_part) & 0xffff0000u);
    }
  }

  // The rows from `first_row` on, in the host's memory.
  void Fill(const Matrix& out, int first_row) const {
    for (int row = 0; row < out.rows; ++row) {
      for (int col = 0; col < out.cols; col += kRun) {
        float values[kRun];
        Run(first_row + row, col, values);
        for (int i = 0; i < kRun && col + i < out.cols; ++i) out.Set(row, col + i, values[i]);
      }
    }
  }
};

}  // namespace lockstep
