// Whether GEMMs use AVX512-BF16's dot instruction, vdpbf16ps. dot_panel.cc says how they do.
#pragma once

#include <climits>
#include <cstdint>
#include <span>

namespace lockstep::cpu {

// One lane of the instruction, in software. `a` and `b` each hold two bf16 values.
using DotModel = float (*)(float sum, uint32_t a, uint32_t b);

inline constexpr int kNeverDot = INT_MAX;

struct DotChoice {
  DotModel model = nullptr;    // if not null, it stands in for the instruction
  int least_rows = kNeverDot;  // a block of fewer rows takes fused multiply-adds
};

// The same GEMM, done both ways.
struct DotTiming {
  int rows = 0;
  double fma_seconds = 0;
  double dot_seconds = 0;
};

// The fewest rows from which on the instruction clearly wins. The rows of `timings` ascend.
constexpr int LeastRowsThatGain(std::span<const DotTiming> timings) {
  constexpr double kClearGain = 1.1;
  int least = kNeverDot;
  for (auto timing = timings.rbegin(); timing != timings.rend(); ++timing) {
    if (timing->fma_seconds <= kClearGain * timing->dot_seconds) break;
    least = timing->rows;
  }
  return least;
}

}  // namespace lockstep::cpu
