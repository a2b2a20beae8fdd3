#include "kernels/check/self_check_cases.h"

#include <utility>

#include "kernels/check/cases.h"

namespace lockstep::check {
namespace {

constexpr std::pair<int, int> kRowsAndInputsOfEachQkvTile[] = {
    {3, 256}, {20, 16}, {40, 16}, {70, 16}};

void AddQuantized(Quantization quantization, Scales scales, std::vector<OpCase>& cases) {
  GemmSpec spec{
      .outputs = 16, .inputs = 96, .limit = 0.75f, .quantization = quantization, .scales = scales};
  for (const int rows : {3, 20, 40, 140}) {
    spec.group_rows = {rows};
    cases.push_back(MatMulCase(spec, DType::kF32));
  }
  spec.group_rows = {0, 17, 3};
  cases.push_back(GatedMatMulCase(spec));
  // As wide as Hopper's wgmma tile.
  spec.group_rows = {49};
  spec.outputs = 256;
  cases.push_back(MatMulCase(spec, DType::kF32));
}

// The recurrences, wide heads, windows, sinks and biased experts.
void AddHybrid(DType dtype, std::vector<OpCase>& cases) {
  using enum RecurrentLayout::Start;
  const RecurrentLayout prefill{{{35, kInPlace}, {2, kPrevious}}, 20};
  const RecurrentLayout decode{{{1, kInPlace}, {1, kPadding}}};
  cases.insert(cases.end(),
               {CausalConvCase(prefill, 32, 4, dtype), CausalConvCase(decode, 32, 4, dtype),
                DeltaRuleCase({prefill, 1, 1, 128, 16, dtype}),
                DeltaRuleCase({decode, 1, 2, 128, 16, dtype}),
                AttentionCase({{{2, 66}, {1, 65}}, 1, 1, 256, 16, dtype}),
                AttentionCase({.sequences = {{3, 520}, {1, 70}},
                               .heads = 2,
                               .kv_heads = 1,
                               .head_dim = 16,
                               .block_size = 16,
                               .dtype = dtype,
                               .planned = false,
                               .window = 20,
                               .sinks = true}),
                GatedMatMulCase({.group_rows = {2, 3},
                                 .outputs = 16,
                                 .inputs = 32,
                                 .dtype = dtype,
                                 .bias = true,
                                 .limit = 1.5f,
                                 .group_biases = true,
                                 .form = SwiGluForm::kOai}),
                BiasedRouterCase({3, 16, dtype}, 7, dtype)});
  // CUDA has other kernels for each of these sizes.
  const RecurrentLayout mixed{{{3, kNew}, {1, kStored}}};
  const QkvSpec wide{
      .kv_heads = 1, .head_dim = 144, .rotary_dim = 32, .norm = true, .rounds_once = true};
  cases.insert(cases.end(),
               {CausalConvCase(mixed, 16, 3, dtype), DeltaRuleCase({mixed, 1, 1, 48, 16, dtype}),
                PrepareQkvCase({2, 144, dtype}, wide)});
  if (dtype != DType::kBf16) return;
  for (const int head_dim : {80, 144}) {
    cases.push_back(AttentionCase({.sequences = {{1, 70}},
                                   .heads = 1,
                                   .kv_heads = 1,
                                   .head_dim = head_dim,
                                   .block_size = 16,
                                   .planned = false,
                                   .window = 20,
                                   .sinks = true}));
  }
  for (const auto& [tokens, inputs] : kRowsAndInputsOfEachQkvTile) {
    cases.push_back(ProjectQkvCase({tokens, 144}, wide, inputs, /*further=*/16));
  }
}

}  // namespace

// Each is as small as it can be while it crosses a tile, a chunk or a span.
std::vector<OpCase> SelfCheckCases(DType dtype) {
  const RowsSpec rows{5, 128, dtype};
  const RowsSpec logits{12, 1100, dtype};
  std::vector<OpCase> cases = {
      EmbedCase(rows, 19, /*packed=*/true),
      GatherCase(rows, DType::kF32),
      ScatterCase(rows),
      RmsNormCase({3, 1056, dtype}, 1056, /*high_precision=*/false, dtype),
      RmsNormCase(rows, 64, /*high_precision=*/true, DType::kF32),
      RopeCase(rows, 64, 32, /*fp32=*/false, dtype),
      RopeCase(rows, 128, 128, /*fp32=*/true, dtype),
      MatMulCase({{3}, 37, 272, dtype}, DType::kF32),
      MatMulCase({.group_rows = {140}, .outputs = 48, .inputs = 80, .dtype = dtype, .bias = true},
                 DType::kF32),
      MatMulCase({{20}, 16, 80, dtype}, DType::kF32),
      MatMulCase({{40}, 16, 80, dtype}, DType::kF32),
      MatMulCase({{2, 0, 19}, 32, 48, dtype}, dtype),
      GatedMatMulCase(
          {.group_rows = {0, 17, 3}, .outputs = 32, .inputs = 80, .dtype = dtype, .gather = true}),
      AttentionCase({{{9, 70}, {2, 530}}, 2, 1, 64, 16, dtype}),
      AttentionCase({{{5, 5}, {3, 66}}, 2, 2, 128, 0, dtype}),
      AttentionCase({{{1, 514}, {1, 520}, {1, 70}}, 6, 1, 16, 16, dtype, 1, {0, 470, 64}}),
      AttentionCase({{{1, 66}}, 1, 1, 128, 16, dtype}),
      RouterLogitsCase({9, 1056, dtype}, 7, DType::kF32),
      RouteCase({5, 40, dtype}, {Scoring::kSoftmax, 4}, dtype),
      RouteCase({5, 40, dtype}, {Scoring::kSigmoid, 4, true, 4, 2, 2.5f}, DType::kF32),
      DispatchCase(20, 3, 9, 7),
      CombineCase(rows, 3, 9),
      AddNormCase({3, 1056, dtype}, /*dense=*/true, /*top_k=*/3, 0.22f),
      PrepareQkvCase(rows, {.kv_heads = 1, .head_dim = 64, .rotary_dim = 32, .norm = true}),
      FusedRouterCase({9, 64, dtype}, 20, DType::kF32, {Scoring::kSoftmax, 4}),
      RouterDispatchCase({35, 16, dtype}, 9, {Scoring::kSoftmax, 3}),
      SampleCase(logits, /*keep=*/true),
      UntruncatedSampleCase(logits),
      LogProbsCase(logits, /*top=*/3),
      SkippingCopyCase(rows, dtype),
      RmsNormCase(rows, 64, /*high_precision=*/false, dtype, /*weighted=*/false),
      RopeCase(rows, 64, 32, /*fp32=*/true, dtype, {32, true, true, true}),
      BlockMatMulCase({3, 2, 16, 32, 48, 64, dtype}),
      BlockMatMulCase({40, 2, 16, 16, 16, 16, dtype}),
      BlockMatMulCase({140, 2, 16, 16, 16, 16, dtype}),
      SparseAttentionCase({{{{2, 2}, {1, 2090}}, 16}, 3, 32, 16, 4, 510, 8, true, dtype}),
      SparseAttentionCase({{{{2, 66}}, 0}, 17, 48, 32, 1, 0, 0, false, dtype}),
      SelectCase({{{{2, 4}, {2, 280}}, 16}, 16, 32, 4, 9, dtype}),
      SelectCase({{{{2, 70}}, 0}, 16, 32, 1, 30, dtype, Flavor::kSmooth, /*close=*/true}),
      PoolCase({{{{6, 8}}, 6}, 32, 4, /*overlap=*/true, dtype}),
      ReadStreamsCase({3, 272, dtype}, {4, 3, 1e-6f}, /*gates_only=*/false),
      WriteStreamsCase(rows, 4),
      RouterLogitsCase({2, 16384, dtype}, 2, DType::kF32),
      RouteCase({5, 40, dtype}, {Scoring::kSqrtSoftplus, 4, true, 1, 1, 1.5f}, dtype),
      RouteCase({5, 40, dtype}, {Scoring::kSqrtSoftplus, 4, true}, dtype, /*table=*/true),
  };
  const std::vector<OpCase> rowwise = RowwiseCases(rows);
  cases.insert(cases.begin(), rowwise.begin(), rowwise.end());
  AddHybrid(dtype, cases);
  if (dtype == DType::kBf16) {
    for (const auto& [tokens, inputs] : kRowsAndInputsOfEachQkvTile) {
      cases.push_back(ProjectQkvCase({tokens, 32}, {1, 32, 16, true, true}, inputs));
    }
    // As wide as Hopper's wgmma tile. Together the two gated tiles go round its ring of stages.
    cases.push_back(MatMulCase({{18}, 256, 64}, DType::kF32));
    cases.push_back(
        GatedMatMulCase({.group_rows = {31, 3}, .outputs = 128, .inputs = 144, .gather = true}));
    AddQuantized({Encoding::kE4m3, 8, 64}, Scales::kArbitrary, cases);
    AddQuantized({Encoding::kE2m1, 1, kMxBlock}, Scales::kPowersOfTwo, cases);
  }
  if (dtype == DType::kF32) {
    cases.insert(cases.end(), {PenalizeCase(3, 50, /*additive=*/true), FeedCase(5),
                               ShareCase({5, 16, dtype}, 3, 9, 2, 3)});
  }
  return cases;
}

}  // namespace lockstep::check
