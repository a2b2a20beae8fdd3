#include "absl/strings/str_format.h"
#include "kernels/check/cases.h"

namespace lockstep::check {

OpCase ReadStreamsCase(RowsSpec spec, HyperConnectionRule rule, bool gates_only) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const int count = gates_only ? rule.streams : rule.coefficients();
    const RowsSpec x{spec.rows, rule.streams * spec.cols, spec.dtype, spec.flavor};
    // Odd values in other rows than those of x, whose own would hide them.
    const auto logits = [noise = Noise(90, 6, spec.flavor)](int row, int col) {
      return noise(row + 1, col);
    };
    const ReadStreamsArgs args{.x = NoisyInput(rig, x, rows, 91, 3),
                               .coefficients = rig.Input(rows, count, DType::kF32, logits),
                               .scale = rig.Array({0, gates_only ? 1 : 3},
                                                  [](int i) { return 1 + Noise(92, 0.3f)(0, i); }),
                               .base = rig.Array({0, count}, [](int i) { return Noise(93)(0, i); }),
                               .norm_epsilon = 1e-5f,
                               .rule = rule,
                               .out = rig.Output(rows.count, spec.cols, spec.dtype)};
    rig.ops().ReadStreams(args);
    rig.Collect(args.out);
    rig.Collect(args.coefficients);
  };
  const std::string name =
      absl::StrFormat("%s, %d streams, %d rounds%s", Describe("ReadStreams", spec), rule.streams,
                      rule.sinkhorn_rounds, gates_only ? ", read gates alone" : "");
  return {name, spec.rows, run, {spec.cols}};
}

OpCase WriteStreamsCase(RowsSpec spec, int streams) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const RowsSpec x{spec.rows, streams * spec.cols, spec.dtype, spec.flavor};
    const WriteStreamsArgs args{
        .x = NoisyInput(rig, x, rows, 94),
        .delta = NoisyInput(rig, spec, rows, 95),
        .coefficients = rig.Input(rows, HyperConnectionRule{streams}.coefficients(), DType::kF32,
                                  Noise(96, 0.5f))};
    rig.ops().WriteStreams(args);
    rig.Collect(args.x);
  };
  const std::string name =
      absl::StrFormat("%s, %d streams", Describe("WriteStreams", spec), streams);
  return {name, spec.rows, run, {spec.cols}};
}

}  // namespace lockstep::check
