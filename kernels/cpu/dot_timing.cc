// Finds out where the bf16 dot instruction pays. Some CPUs run it at twice the rate of fused
// multiply-adds and others no faster, and a few rows do not repay the pairing of a panel.

#include <algorithm>
#include <chrono>
#include <map>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace lockstep::cpu::LS_TARGET {
namespace {

constexpr int kOutputs = 256;
constexpr int kInputs = 512;
constexpr int kRowCounts[] = {8, 16, 32, 96};
// The turn with the median ratio counts. On a shared core the speed changes from moment to moment,
// so each side's fastest time could come from another state of it.
constexpr int kTurns = 25;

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
  const auto seconds = [&](int rows, int least_dot_rows) {
    context.dot = {model, least_dot_rows};
    return SecondsOf(context, {.x = Matrix::Dense(x.data(), kType, rows, kInputs),
                               .weight = weight,
                               .out = Matrix::Dense(out.data(), kType, rows, kOutputs)});
  };
  std::map<int, std::vector<DotTiming>> turns;
  for (int turn = 0; turn < kTurns; ++turn) {
    for (const int rows : kRowCounts) {
      turns[rows].push_back({rows, seconds(rows, kNeverDot), seconds(rows, 1)});
    }
  }
  std::vector<DotTiming> timings;
  for (auto& [rows, each] : turns) {
    std::ranges::sort(each, {}, [](const DotTiming& t) { return t.fma_seconds / t.dot_seconds; });
    timings.push_back(each[kTurns / 2]);
  }
  return LeastRowsThatGain(timings);
}

}  // namespace lockstep::cpu::LS_TARGET
