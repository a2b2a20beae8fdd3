#include "kernels/check/dot_cases.h"

#include <cmath>

#include "absl/strings/str_format.h"

namespace lockstep::check {

OpCase DotCase(const DotSpec& spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Weight shape{.rows = spec.outputs, .cols = spec.inputs, .packed = spec.packed};
    const Matrix out = rig.Output(rows.count, spec.outputs, DType::kF32);
    rig.ops().MatMul({.x = rig.Input(rows, spec.inputs, DType::kBf16, spec.x),
                      .weight = rig.MakeWeight(shape, spec.weight),
                      .out = out});
    rig.Collect(out);
  };
  return {.name = absl::StrFormat("MatMul bf16 %dx%dx%d%s with %s", spec.rows, spec.outputs,
                                  spec.inputs, spec.packed ? " packed" : "", spec.name),
          .rows = spec.rows,
          .run = run,
          .widths = {spec.inputs}};
}

Values WithExponents(uint64_t seed, int least, int greatest) {
  return [=](int row, int col) {
    const uint64_t bits = Hash(seed, row, col);
    const float significand = static_cast<float>(128 + bits % 128) / 128;
    const int exponent = least + static_cast<int>((bits >> 8) % (greatest - least + 1));
    return std::ldexp((bits & 128) != 0 ? -significand : significand, exponent);
  };
}

std::vector<OpCase> DotCases() {
  std::vector<OpCase> cases = {
      DotCase({"ordinary values", Noise(1), Noise(2), /*inputs=*/550}),
      DotCase({"ordinary values", Noise(1), Noise(2), /*inputs=*/70, /*packed=*/false}),
      // These sums drop many bits, and often tie.
      DotCase({"terms of unlike size", WithExponents(3, -12, 12), WithExponents(4, -12, 12)}),
      DotCase({"the least products", WithExponents(5, -56, -56), WithExponents(6, -56, -56)}),
      DotCase({"the least weights", WithExponents(7, 14, 20), WithExponents(8, -126, -120)}),
      DotCase({"sums that overflow", WithExponents(9, 61, 63), WithExponents(10, 61, 63)}),
      DotCase({"zeros of both signs", Noise(11, 1, Flavor::kTied), Noise(12, 1, Flavor::kTied),
               /*inputs=*/2}),
  };
  // Each height of a tile is a kernel of its own.
  for (int rows = 1; rows <= 12; ++rows) {
    cases.push_back(DotCase({.name = "ordinary values",
                             .x = Noise(13),
                             .weight = Noise(14),
                             .inputs = 18,
                             .rows = rows}));
  }
  return cases;
}

}  // namespace lockstep::check
