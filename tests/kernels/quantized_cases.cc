// The cases of GEMMs by quantised weights.

#include "absl/strings/str_format.h"
#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/variants.h"

namespace lockstep::check {
namespace {

constexpr Quantization kMxfp4{Encoding::kE2m1, 1, kMxBlock};

constexpr Quantization Fp8(int block_rows, int block_cols) {
  return {Encoding::kE4m3, block_rows, block_cols};
}

struct Shape {
  std::vector<int> group_rows;
  int outputs;
  int inputs;
  Quantization quantization;
};

// Each shape with each kind of scales. The other options take turns.
std::vector<GemmSpec> Specs(std::initializer_list<Shape> shapes) {
  std::vector<GemmSpec> specs;
  for (const auto& [group_rows, outputs, inputs, quantization] : shapes) {
    for (Scales scales : {Scales::kPowersOfTwo, Scales::kArbitrary, Scales::kExtreme}) {
      if (scales == Scales::kArbitrary && quantization.encoding == Encoding::kE2m1) continue;
      const bool dense = group_rows.size() == 1;
      const uint64_t turn = Hash(7, static_cast<int>(specs.size()), 0);
      specs.push_back({.group_rows = group_rows,
                       .outputs = outputs,
                       .inputs = inputs,
                       .bias = dense && scales != Scales::kExtreme && turn % 2 == 0,
                       .gather = !dense && turn % 2 == 0,
                       .limit = turn / 2 % 3 == 0 ? 0.75f : kInfinity,
                       .quantization = quantization,
                       .scales = scales,
                       .rewrite = turn / 6 % 2 == 0});
    }
  }
  return specs;
}

std::vector<OpCase> CasesOf(const std::vector<GemmSpec>& specs) {
  std::vector<OpCase> cases;
  for (const GemmSpec& spec : specs) {
    // fp32 output keeps the accumulator, where a wrong weight cannot hide.
    const bool gated = (cases.size() + 1) % 3 != 0;
    for (OpCase op :
         {MatMulCase(spec, kF32), gated ? GatedMatMulCase(spec) : MatMulCase(spec, kBf16)}) {
      op.beyond_records = spec.scales == Scales::kExtreme;
      cases.push_back(std::move(op));
    }
  }
  return cases;
}

// MatMul and GatedMatMul. Weights may be infinite, but x is so small that no finite sum overflows.
OpCase HugeScaleCase(const Shape& shape) {
  const Weight layout{.rows = shape.outputs,
                      .cols = shape.inputs,
                      .packed = true,
                      .quantization = shape.quantization};
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = rig.Input(rows, layout.cols, kBf16, Noise(30, 0x1p-14f));
    const auto weight = [&](uint64_t seed, bool rewrite) {
      return QuantizedNoise(layout, Scales::kExtreme, seed).WithoutTinyScales().Make(rig, rewrite);
    };
    const Weight gate = weight(31, /*rewrite=*/false), up = weight(32, /*rewrite=*/true);
    const Matrix sums = rig.Output(rows.count, layout.rows, kF32);
    const Matrix gated = rig.Output(rows.count, layout.rows, kBf16);
    rig.ops().MatMul({.x = x, .weight = up, .out = sums});
    rig.ops().GatedMatMul({.x = x, .gate = gate, .up = up, .out = gated});
    rig.Collect(sums);
    rig.Collect(gated);
  };
  const Quantization& blocks = shape.quantization;
  return {.name = absl::StrFormat(
              "MatMul and GatedMatMul bf16 %dx%dx%d %s in %dx%d blocks with huge scales",
              shape.group_rows[0], layout.rows, layout.cols,
              blocks.encoding == Encoding::kE4m3 ? "E4M3" : "E2M1", blocks.block_rows,
              blocks.block_cols),
          .rows = shape.group_rows[0],
          .run = run,
          .widths = {layout.cols, layout.rows}};
}

}  // namespace

std::vector<GemmSpec> Fp8Gemms() {
  return Specs({{{1}, 272, 400, Fp8(128, 128)},
                {{19}, 144, 256, Fp8(128, 128)},
                {{3}, 80, 1072, Fp8(1, 1072)},
                {{40}, 48, 112, Fp8(3, 32)},
                {{150}, 80, 80, Fp8(16, 64)},
                {{2}, 131, 208, Fp8(1, 96)},
                {{1}, 1, 16, Fp8(128, 128)},
                {{1, 0, 1, 1, 0, 2}, 48, 272, Fp8(32, 128)},
                {{0, 5, 17, 0, 33}, 32, 96, Fp8(1, 32)},
                {{70, 0, 131}, 48, 48, Fp8(24, 48)},
                {{7}, 35, 67, Fp8(2, 32)},
                {{30}, 50, 1101, Fp8(128, 128)},
                {{3, 9, 0, 1}, 21, 35, Fp8(1, 35)}});
}

std::vector<GemmSpec> Mxfp4Gemms() {
  return Specs({{{1}, 208, 1056, kMxfp4},
                {{19}, 80, 160, kMxfp4},
                {{40}, 64, 32, kMxfp4},
                {{150}, 80, 96, kMxfp4},
                {{5}, 131, 64, kMxfp4},
                {{1, 0, 1, 1, 0, 2}, 48, 288, kMxfp4},
                {{0, 5, 17, 0, 33}, 32, 96, kMxfp4},
                {{70, 0, 131}, 48, 64, kMxfp4},
                {{3, 9, 0, 1}, 21, 32, kMxfp4}});
}

std::vector<OpCase> Fp8Cases() { return CasesOf(Fp8Gemms()); }
std::vector<OpCase> Mxfp4Cases() { return CasesOf(Mxfp4Gemms()); }

std::vector<OpCase> HugeScaleCases() {
  return {HugeScaleCase({{3}, 80, 272, Fp8(1, 128)}), HugeScaleCase({{70}, 144, 96, Fp8(2, 32)}),
          HugeScaleCase({{3}, 80, 288, kMxfp4}),      HugeScaleCase({{70}, 144, 96, kMxfp4}),
          HugeScaleCase({{33}, 256, 80, Fp8(2, 32)}), HugeScaleCase({{49}, 256, 96, kMxfp4})};
}

}  // namespace lockstep::check
