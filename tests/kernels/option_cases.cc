// The cases of the ops and options in ops.h that only some families use.

#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/variants.h"

namespace lockstep::check {

std::vector<OpCase> SkippingCopyCases() {
  std::vector<OpCase> cases;
  for (DType from : kTypes) {
    for (DType to : kTypes) {
      for (int cols : {37, 80, 2064}) cases.push_back(SkippingCopyCase({14, cols, from}, to));
    }
  }
  return cases;
}

std::vector<OpCase> WeightlessNormCases() {
  std::vector<OpCase> cases;
  const auto add = [&](const RowsSpec& spec, int width) {
    for (bool high_precision : {false, true}) {
      cases.push_back(RmsNormCase(spec, width, high_precision, spec.dtype, /*weighted=*/false));
      if (spec.dtype != kF32) {
        cases.push_back(RmsNormCase(spec, width, high_precision, kF32, false));
      }
    }
  };
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 128}, {3, 2064}, {2, 1031}})) {
    add(spec, spec.cols);
  }
  for (const RowsSpec& spec : Variants({{5, 1536}})) {
    for (int width : {24, 512}) add(spec, width);
  }
  return cases;
}

std::vector<OpCase> RopeFormCases() {
  struct Shape {
    int heads, head_dim, rotary_dim, first;
  };
  constexpr Shape kShapes[] = {
      {3, 192, 64, 128}, {1, 576, 64, 512}, {2, 128, 64, 0}, {3, 48, 22, 10}, {5, 13, 6, 4}};
  std::vector<OpCase> cases;
  for (const auto& [heads, head, rotary, first] : kShapes) {
    for (int bits = 0; bits < 8; ++bits) {
      const RopeForm form{first, (bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
      for (DType dtype : kTypes) {
        const RowsSpec spec{8, heads * head, dtype, kFlavors[cases.size() % 3]};
        for (bool fp32 : {false, true}) {
          cases.push_back(RopeCase(spec, head, rotary, fp32, dtype, form));
        }
        if (dtype == kF32) cases.push_back(RopeCase(spec, head, rotary, true, kBf16, form));
      }
    }
  }
  return cases;
}

std::vector<OpCase> LimitCases() {
  std::vector<OpCase> cases;
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 80}})) {
    for (float limit : {0.75f, 10.0f}) cases.push_back(SwiGluCase(spec, limit));
  }
  const GemmSpec shapes[] = {{{1}, 96, 272}, {{19}, 48, 80},          {{150}, 80, 32},
                             {{5}, 35, 67},  {{2, 0, 17, 1}, 32, 48}, {{70, 0, 131}, 48, 16}};
  for (GemmSpec spec : shapes) {
    for (DType dtype : kTypes) {
      spec.dtype = dtype;
      spec.limit = 1.25f;
      spec.packed = cases.size() % 3 != 0;
      spec.gather = spec.group_rows.size() > 1;
      spec.bias = !spec.gather && spec.packed;
      cases.push_back(GatedMatMulCase(spec));
    }
  }
  return cases;
}

std::vector<OpCase> BlockGemmCases() {
  // Rows and groups; outputs and out_step; inputs and x_step.
  const BlockSpec shapes[] = {{1, 5, 512, 576, 128, 192}, {3, 3, 128, 128, 512, 512},
                              {19, 4, 48, 64, 80, 112},   {40, 1, 16, 16, 16, 16},
                              {150, 2, 80, 96, 32, 32},   {2, 64, 16, 32, 16, 48},
                              {7, 3, 21, 22, 35, 38},     {33, 2, 1, 1, 5, 5}};
  std::vector<OpCase> cases;
  for (BlockSpec spec : shapes) {
    for (DType dtype : kTypes) {
      for (bool packed : {false, true}) {
        spec.dtype = dtype;
        spec.packed = packed;
        cases.push_back(BlockMatMulCase(spec));
      }
    }
  }
  return cases;
}

std::vector<OpCase> LongRouterLogitsCases() {
  std::vector<OpCase> cases;
  for (DType dtype : kTypes) {
    cases.push_back(RouterLogitsCase({3, 16384, dtype}, 24, kF32));
    cases.push_back(RouterLogitsCase({10, 16384, dtype}, 4, kF32));
    cases.push_back(RouterLogitsCase({1, 28672, dtype}, 3, kF32));
  }
  return cases;
}

std::vector<OpCase> SqrtSoftplusCases() {
  const auto rule = [](int top_k, bool normalize) {
    return RoutingRule{Scoring::kSqrtSoftplus, top_k, normalize, 1, 1, normalize ? 1.5f : 2.3f};
  };
  std::vector<OpCase> cases;
  for (const bool table : {false, true}) {
    for (const RowsSpec& logits : Variants({{14, 6}, {14, 256}, {5, 1101}})) {
      for (bool normalize : {false, true}) {
        cases.push_back(RouteCase(logits, rule(6, normalize), logits.dtype, table));
      }
      cases.push_back(RouteCase(logits, rule(3, true), logits.dtype == kF32 ? kBf16 : kF32, table));
    }
    cases.push_back(RouteCase({7, 200}, rule(40, true), kBf16, table));
    for (const RowsSpec& x : Variants({{21, 48}})) {
      for (DType logits : kTypes) {
        cases.push_back(FusedRouterCase(x, 36, logits, rule(6, true), table));
      }
    }
    cases.push_back(FusedRouterCase({2, 16}, 3100, kF32, rule(2, true), table));
  }
  return cases;
}

}  // namespace lockstep::check
