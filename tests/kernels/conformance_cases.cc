#include "tests/kernels/conformance_cases.h"

#include "tests/kernels/variants.h"

namespace lockstep::check {

std::vector<OpCase> RowwiseSweep() {
  std::vector<OpCase> cases;
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 128}, {3, 2064}, {2, 1031}})) {
    for (OpCase& op : RowwiseCases(spec)) cases.push_back(std::move(op));
  }
  return cases;
}

std::vector<OpCase> CopyCases() {
  std::vector<OpCase> cases;
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 80}, {3, 2064}})) {
    for (bool packed : {false, true}) cases.push_back(EmbedCase(spec, 71, packed));
    for (DType to : kTypes) cases.push_back(GatherCase(spec, to));
    cases.push_back(ScatterCase(spec));
  }
  for (DType dtype : kTypes) {
    for (int cols : {37, 80}) cases.push_back(FillWeightCase({70, cols, dtype}));
  }
  cases.push_back(FeedCase(300));
  return cases;
}

std::vector<OpCase> ElementwiseCases() {
  std::vector<OpCase> cases;
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 80}, {20, 2064}})) {
    cases.push_back(ScaleCase(spec, 12.3f, 1));
    cases.push_back(ScaleCase(spec, 1, 6));
    cases.push_back(AddCase(spec, 1));
    cases.push_back(AddCase(spec, 0.22f));
    cases.push_back(SwiGluCase(spec));
  }
  return cases;
}

std::vector<OpCase> NormCases() {
  std::vector<OpCase> cases;
  const auto add = [&](const RowsSpec& spec, int width) {
    cases.push_back(RmsNormCase(spec, width, /*high_precision=*/false, spec.dtype));
    for (DType out : {spec.dtype, kF32}) cases.push_back(RmsNormCase(spec, width, true, out));
  };
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 48}, {5, 1024}, {5, 3088}, {2, 1031}})) {
    add(spec, spec.cols);
  }
  for (const RowsSpec& spec : Variants({{11, 384}})) {
    for (int width : {24, 64, 128}) add(spec, width);
  }
  return cases;
}

std::vector<OpCase> RopeCases() {
  std::vector<OpCase> cases;
  for (const RowsSpec& spec : Variants({{14, 384}})) {
    for (const auto& [head, rotary] :
         {std::pair{128, 128}, {128, 64}, {64, 64}, {64, 22}, {12, 6}}) {
      for (bool fp32 : {false, true}) {
        cases.push_back(RopeCase(spec, head, rotary, fp32, spec.dtype));
      }
      if (spec.dtype == kF32) cases.push_back(RopeCase(spec, head, rotary, true, DType::kBf16));
    }
  }
  return cases;
}

std::vector<OpCase> DenseGemmCases() {
  struct Shape {
    int rows, outputs, inputs;
  };
  constexpr Shape kShapes[] = {{1, 1, 1},     {1, 1, 16},    {1, 208, 1040}, {2, 35, 67},
                               {3, 131, 48},  {7, 96, 2064}, {13, 50, 1101}, {17, 64, 64},
                               {33, 80, 336}, {70, 37, 19},  {150, 144, 80}, {290, 257, 32}};
  std::vector<OpCase> cases;
  int turn = 0;
  for (const auto& [rows, outputs, inputs] : kShapes) {
    for (DType dtype : kTypes) {
      GemmSpec spec{{rows}, outputs, inputs, dtype};
      // fp32 output keeps the accumulator, where a wrong order cannot hide.
      cases.push_back(MatMulCase(spec, kF32));
      spec.packed = false;
      spec.bias = true;
      cases.push_back(MatMulCase(spec, ++turn % 4 == 1 ? dtype : kF32));
      spec.packed = turn % 3 != 0;
      spec.bias = turn % 5 < 2;
      cases.push_back(GatedMatMulCase(spec));
    }
  }
  return cases;
}

std::vector<OpCase> GroupedGemmCases() {
  std::vector<int> sparse(300);
  for (int group : {3, 40, 41, 130, 299}) sparse[group] = 1 + group % 2;
  const GemmSpec shapes[] = {{{1, 0, 1, 1, 0, 0, 1}, 96, 272},
                             {{0, 5, 16, 17, 0, 33, 2}, 48, 80},
                             {{140, 0, 67, 129}, 80, 48},
                             {{3, 9, 0, 1}, 21, 35},
                             {sparse, 16, 16}};
  std::vector<OpCase> cases;
  for (GemmSpec spec : shapes) {
    for (DType dtype : kTypes) {
      for (bool packed : {false, true}) {
        spec.dtype = dtype;
        spec.packed = packed;
        spec.gather = !packed;
        cases.push_back(MatMulCase(spec, packed ? kF32 : dtype));
        spec.gather = packed;
        cases.push_back(GatedMatMulCase(spec));
      }
    }
  }
  return cases;
}

std::vector<OpCase> AttentionCases() {
  const AttentionSpec shapes[] = {
      // Whole prefills, ending on, before and after the edge of a tile.
      {{{1, 1}, {64, 64}, {63, 63}, {70, 70}}, 2, 2, 64, 0},
      {{{37, 37}, {20, 130}}, 6, 2, 128, 16},
      // Decodes over one, two and three spans.
      {{{1, 512}, {1, 513}, {1, 3}, {1, 1100}}, 8, 1, 64, 16},
      {{{1, 1025}}, 24, 2, 128, 7},
      // A chunk across the edge of a span, among decodes. Its early rows see none of the second.
      {{{1, 65}, {24, 524}, {1, 600}}, 3, 1, 64, 1},
      // Scores so far apart that most probabilities, and whole spans, underflow to 0.
      {{{5, 1030}, {9, 9}}, 2, 1, 64, 256, DType::kBf16, 40},
      {{{11, 75}, {1, 530}, {19, 19}}, 5, 1, 22, 5},
      {{{1, 200}, {3, 3}}, 3, 3, 7, 0},
  };
  std::vector<OpCase> cases;
  for (AttentionSpec spec : shapes) {
    for (DType dtype : kTypes) {
      spec.dtype = dtype;
      cases.push_back(AttentionCase(spec));
    }
  }
  return cases;
}

std::vector<OpCase> DecodeAttentionCases() {
  AttentionSpec unplanned{{{1, 530}, {1, 1}}, 2, 1, 64};
  unplanned.planned = false;
  // Samples of one prompt, which ends inside a span and inside a KV block. One is not finite.
  AttentionSpec group{{{1, 965}, {1, 1000}, {1, 961}, {1, 1030}}, 6, 2, 32, 16};
  group.common_keys = {0, 960, 960, 960};
  group.spoilt_sequence = 1;
  // Two groups behind one system prompt, with a chunk among them.
  AttentionSpec nested{{{1, 200}, {1, 210}, {5, 300}, {1, 280}, {1, 128}}, 12, 1, 16, 5};
  nested.common_keys = {0, 190, 130, 270, 128};

  std::vector<OpCase> cases;
  for (AttentionSpec spec : {unplanned, group, nested}) {
    for (DType dtype : kTypes) {
      spec.dtype = dtype;
      cases.push_back(AttentionCase(spec));
    }
  }
  return cases;
}

std::vector<OpCase> RoutingCases() {
  std::vector<OpCase> cases;
  for (DType dtype : kTypes) {
    for (DType out : kTypes) {
      cases.push_back(RouterLogitsCase({9, 37, dtype}, 5, out));
      cases.push_back(RouterLogitsCase({21, 48, dtype}, 33, out));
      cases.push_back(RouterLogitsCase({3, 2064, dtype}, 13, out));
    }
  }
  for (const RowsSpec& logits : Variants({{14, 6}, {14, 132}, {5, 1101}})) {
    for (bool normalize : {false, true}) {
      const int top_k = std::min(logits.cols, 8);
      cases.push_back(RouteCase(logits, {Scoring::kSoftmax, top_k, normalize}, logits.dtype));
      cases.push_back(RouteCase(logits, {Scoring::kSigmoid, 3, normalize, 1, 1, 2.5f}, kF32));
      cases.push_back(RouteCase(logits, {Scoring::kSigmoid, 4, normalize, 3, 2}, kF32));
    }
  }
  cases.push_back(RouteCase({7, 200}, {Scoring::kSigmoid, 40, true, 50, 35}, kF32));
  cases.push_back(DispatchCase(1, 8, 128, 128));
  cases.push_back(DispatchCase(700, 2, 5, 2));
  cases.push_back(DispatchCase(300, 8, 37, 37));
  cases.push_back(DispatchCase(40, 3, 1101, 1101));
  for (const RowsSpec& spec : Variants({{6, 37}, {6, 1040}})) {
    for (int top_k : {1, 8}) cases.push_back(CombineCase(spec, top_k, 20));
  }
  cases.push_back(CombineCase({3, 32, kF32}, 40, 200));
  return cases;
}

std::vector<OpCase> ShareCases() {
  std::vector<OpCase> cases;
  for (const DType dtype : {DType::kBf16, DType::kF32}) {
    cases.push_back(ShareCase({90, 32, dtype}, 3, 12, 4, 5));
    cases.push_back(ShareCase({2, 16, dtype}, 2, 40, 0, 1));
  }
  return cases;
}

std::vector<OpCase> FusedCases() {
  std::vector<OpCase> cases;
  for (const RowsSpec& spec : Variants({{5, 37}, {7, 48}, {4, 3088}})) {
    cases.push_back(AddNormCase(spec, /*dense=*/true, /*top_k=*/0, 1));
    cases.push_back(AddNormCase(spec, /*dense=*/false, /*top_k=*/8, 1));
    cases.push_back(AddNormCase(spec, /*dense=*/true, /*top_k=*/3, 0.22f));
  }
  for (const RowsSpec& q : Variants({{7, 384}})) {
    for (const auto& [head, rotary] : {std::pair{128, 128}, {128, 64}, {48, 22}, {12, 6}}) {
      for (bool fp32 : {false, true}) {
        cases.push_back(PrepareQkvCase(q, {1, head, rotary, fp32}));
        cases.push_back(PrepareQkvCase(q, {3, head, rotary, fp32, /*norm=*/true}));
        cases.push_back(PrepareQkvCase(q, {2, head, rotary, fp32, true, /*high_precision=*/true}));
      }
    }
  }
  for (DType dtype : kTypes) {
    // Heads that fill a tile, that share one, and that straddle two.
    cases.push_back(ProjectQkvCase({19, 256, dtype}, {1, 128, 128, true, true, true}, 272));
    cases.push_back(ProjectQkvCase({70, 64, dtype}, {2, 16, 6}, 48));
    cases.push_back(ProjectQkvCase({37, 240, dtype}, {1, 80, 40, false, /*norm=*/true}, 32));
  }
  // The last has more tokens than one block sorts.
  for (const auto& [tokens, experts] : {std::pair{1, 128}, {32, 5}, {70, 37}, {513, 6}}) {
    cases.push_back(RouterDispatchCase({tokens, 16}, experts, {Scoring::kSoftmax, 4}));
  }
  for (const RowsSpec& x : Variants({{21, 48}})) {
    cases.push_back(RouterDispatchCase(x, 36, {Scoring::kSigmoid, 4, true, 3, 2}));
    cases.push_back(FusedRouterCase(x, 33, x.dtype, {Scoring::kSoftmax, 8}));
    cases.push_back(FusedRouterCase(x, 36, kF32, {Scoring::kSigmoid, 4, true, 3, 2, 2.5f}));
  }
  // More experts than a block has the shared memory to choose among.
  cases.push_back(FusedRouterCase({2, 16}, 3100, kF32, {Scoring::kSoftmax, 2, true}));
  cases.push_back(RouterDispatchCase({2, 16}, 3100, {Scoring::kSoftmax, 2}));
  return cases;
}

std::vector<OpCase> SamplingCases() {
  std::vector<OpCase> cases = {PenalizeCase(14, 301)};
  for (const RowsSpec& logits : Variants({{4, 1}, {40, 13}, {60, 301}, {20, 2051}})) {
    cases.push_back(SampleCase(logits));
    cases.push_back(LogProbsCase(logits));
  }
  cases.push_back(SampleCase({6, 49155}));
  cases.push_back(LogProbsCase({2, 151936}));
  return cases;
}

std::vector<OpCase> DistributionCases() {
  std::vector<OpCase> cases = {PenalizeCase(14, 301, /*additive=*/true),
                               SampleCase({6, 49155, DType::kF32}, /*keep=*/true),
                               LogProbsCase({2, 49155}, /*top=*/128)};
  for (const RowsSpec& logits : Variants({{4, 1}, {40, 13}, {60, 301}, {20, 2051}})) {
    cases.push_back(SampleCase(logits, /*keep=*/true));
    cases.push_back(LogProbsCase(logits, std::min(logits.cols, 20)));
  }
  return cases;
}

uint64_t HashOf(Backend& backend, std::initializer_list<std::vector<OpCase>> lists) {
  uint64_t hash = 0;
  for (const auto& cases : lists) {
    for (const OpCase& op : cases) {
      const absl::StatusOr<Outputs> outputs = Run(backend, op);
      for (const std::vector<float>& output : *outputs) {
        for (float x : output) hash = Hash(hash, IsNan(x) ? 1 : BitsOf(x), 0);
      }
    }
  }
  return hash;
}

}  // namespace lockstep::check
