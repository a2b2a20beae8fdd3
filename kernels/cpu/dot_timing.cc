// Finds out where the bf16 dot instruction pays. Some CPUs run it at twice the rate of fused
// multiply-adds and others no faster, and a few rows do not repay the pairing of a panel.

#include <algorithm>
#include <chrono>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace lockstep::cpu::LS_TARGET {
namespace {

constexpr int kOutputs = 256;
constexpr int kInputs = 512;
constexpr int kRowCounts[] = {8, 16, 32, 96};
// The fastest turn counts, so an interruption does not decide.
constexpr int kTurns = 7;

double SecondsOf(Context& context, const MatMulArgs& args) {
  const auto start = std::chrono::steady_clock::now();
  MatMul(context, args);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int MeasureLeastDotRows(DotModel model) {
  constexpr DType kType = DType::kBf16;
  const int most_rows = std::ranges::max(kRowCounts);
  const int64_t size = PackedSize(kOutputs, kInputs);
  const auto layout = [&](Arena& arena) { return arena.Take<Bf16>(size); };
  Scratch aligned(1);
  aligned.Reserve(layout);
  const Weight weight{aligned.Get(layout), kType, 1, kOutputs, kInputs, size, /*packed=*/true};
  std::fill_n(static_cast<Bf16*>(weight.data), size, ToBf16(0.3f));
  std::vector<Bf16> x(most_rows * kInputs, ToBf16(0.7f));
  std::vector<Bf16> out(most_rows * kOutputs);

  Context context(Arithmetic::kFma, /*threads=*/1);
  std::vector<DotTiming> timings;
  for (const int rows : kRowCounts) {
    const MatMulArgs args{.x = Matrix::Dense(x.data(), kType, rows, kInputs),
                          .weight = weight,
                          .out = Matrix::Dense(out.data(), kType, rows, kOutputs)};
    DotTiming best{rows, kInfinity, kInfinity};
    for (int turn = 0; turn < kTurns; ++turn) {
      context.dot = {model, kNeverDot};
      best.fma_seconds = std::min(best.fma_seconds, SecondsOf(context, args));
      context.dot = {model, 1};
      best.dot_seconds = std::min(best.dot_seconds, SecondsOf(context, args));
    }
    timings.push_back(best);
  }
  return LeastRowsThatGain(timings);
}

}  // namespace lockstep::cpu::LS_TARGET
