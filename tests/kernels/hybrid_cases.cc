// What Qwen3.5 and gpt-oss need: recurrences, heads of 256, windows, sinks and biased experts.

#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/variants.h"

namespace lockstep::check {
namespace {

using enum RecurrentLayout::Start;

std::vector<RecurrentLayout> Layouts() {
  return {// Prefills that are shorter than the convolution, and that cross every tile of tokens.
          {{{1, kNew}, {2, kStored}, {70, kInPlace}, {3, kNew}}, 33},
          // A decode step, as a graph pads it.
          {{{1, kInPlace}, {1, kStored}, {1, kNew}, {1, kPadding}, {1, kPadding}}},
          // Three waves.
          {{{9, kNew}, {6, kPrevious}, {1, kPrevious}, {5, kInPlace}}, 4},
          {{{4, kInPlace}}, 1},
          {.sequences = {{19, kNew}, {2, kNew}}, .keeps_states = false}};
}

}  // namespace

std::vector<OpCase> CausalConvCases() {
  std::vector<OpCase> cases;
  for (const DType dtype : kTypes) {
    for (const RecurrentLayout& layout : Layouts()) {
      for (const auto& [channels, taps] :
           {std::pair{48, 4}, {37, 3}, {16, 2}, {32, kMaxConvTaps}}) {
        cases.push_back(CausalConvCase(layout, channels, taps, dtype));
      }
    }
    cases.push_back(CausalConvCase(Layouts()[2], 1040, 4, dtype));
    for (const Flavor flavor : {Flavor::kTied, Flavor::kExtreme}) {
      cases.push_back(CausalConvCase(Layouts()[2], 48, 4, dtype, flavor));
    }
  }
  return cases;
}

std::vector<OpCase> DeltaRuleCases() {
  std::vector<OpCase> cases;
  for (const DType dtype : kTypes) {
    for (const RecurrentLayout& layout : Layouts()) {
      cases.push_back(DeltaRuleCase({layout, 1, 3, 48, 16, dtype}));
      cases.push_back(DeltaRuleCase({layout, 2, 2, 13, 19, dtype}));
    }
    for (const Flavor flavor : {Flavor::kTied, Flavor::kExtreme}) {
      cases.push_back(DeltaRuleCase({Layouts()[1], 2, 4, 16, 48, dtype, flavor}));
    }
    cases.push_back(DeltaRuleCase({Layouts()[3], 1, 1, kSumChunk + 40, 3, dtype}));
  }
  // The released models' heads.
  for (const int layout : {1, 2}) {
    cases.push_back(DeltaRuleCase({Layouts()[layout], 1, 2, 128, 128}));
  }
  cases.push_back(DeltaRuleCase({Layouts()[2], 1, 2, 48, 16, DType::kBf16, Flavor::kExtreme}));
  return cases;
}

std::vector<OpCase> RecurrenceWithDraftsCases() {
  // A decode step whose graph has room for more sequences.
  const RecurrentLayout layout{
      {{3, kInPlace}, {1, kInPlace}, {1, kPadding}, {0, kPadding}, {0, kPadding}}, 1};
  std::vector<OpCase> cases;
  for (const DType dtype : kTypes) {
    cases.push_back(CausalConvCase(layout, 37, 3, dtype));
    cases.push_back(CausalConvCase(layout, 1040, 4, dtype));
    cases.push_back(DeltaRuleCase({layout, 2, 2, 13, 19, dtype}));
    cases.push_back(DeltaRuleCase({layout, 1, 2, 128, 128, dtype}));
  }
  return cases;
}

std::vector<OpCase> WindowAttentionCases() {
  std::vector<OpCase> cases;
  for (const DType dtype : kTypes) {
    // Windows begin and end on both sides of the edges of tiles and spans.
    for (const int window : {1, 5, 64, 128, 600}) {
      for (const int block_size : {0, 7, 16}) {
        cases.push_back(AttentionCase({.sequences = {{20, 20}, {9, 133}, {1, 513}, {3, 641}},
                                       .heads = 4,
                                       .kv_heads = 2,
                                       .head_dim = 16,
                                       .block_size = block_size,
                                       .dtype = dtype,
                                       .planned = false,
                                       .window = window,
                                       .sinks = block_size != 7}));
      }
    }
    // Several tiles of rows, whose windows begin in different tiles and spans.
    for (const int head_dim : {16, 80, 144}) {
      cases.push_back(AttentionCase({.sequences = {{70, 560}, {1, 540}},
                                     .heads = 1,
                                     .kv_heads = 1,
                                     .head_dim = head_dim,
                                     .block_size = 16,
                                     .dtype = dtype,
                                     .planned = false,
                                     .window = 37,
                                     .sinks = true}));
    }
    // gpt-oss's heads, in both kinds of layer.
    for (const int window : {0, 128}) {
      for (const std::vector<Sequence>& sequences :
           {std::vector<Sequence>{{11, 140}}, {{1, 1}, {1, 128}, {1, 129}, {1, 530}}}) {
        cases.push_back(AttentionCase({.sequences = sequences,
                                       .heads = 8,
                                       .kv_heads = 1,
                                       .head_dim = 64,
                                       .block_size = 16,
                                       .dtype = dtype,
                                       .planned = window == 0,
                                       .window = window,
                                       .sinks = true}));
      }
    }
  }
  return cases;
}

std::vector<OpCase> WideHeadCases() {
  std::vector<OpCase> cases;
  for (const DType dtype : kTypes) {
    cases.push_back(AttentionCase({{{9, 9}, {2, 66}}, 8, 1, 256, 16, dtype}));
    cases.push_back(AttentionCase({{{2, 514}}, 2, 2, 144, 16, dtype}));
    cases.push_back(
        AttentionCase({{{1, 515}, {1, 520}, {1, 3}}, 6, 1, 256, 16, dtype, 1, {0, 470, 0}}));
    for (const bool high_precision : {false, true}) {
      const QkvSpec spec{.kv_heads = 1,
                         .head_dim = 256,
                         .rotary_dim = 64,
                         .norm = true,
                         .high_precision = high_precision,
                         .rounds_once = true};
      cases.push_back(PrepareQkvCase({3, 512, dtype}, spec));
      for (const int tokens : {1, 17}) {
        cases.push_back(ProjectQkvCase({tokens, 512, dtype}, spec, 16, /*further=*/512));
      }
    }
    cases.push_back(ProjectQkvCase({5, 96, dtype}, {1, 48, 16}, 16, /*further=*/96));
  }
  return cases;
}

std::vector<OpCase> BiasedExpertCases() {
  std::vector<OpCase> cases;
  const auto add = [&](GemmSpec spec) {
    spec.bias = spec.group_biases = true;
    spec.limit = 1.5f;
    spec.form = SwiGluForm::kOai;
    cases.push_back(MatMulCase(spec, spec.dtype));
    spec.gather = true;
    cases.push_back(GatedMatMulCase(spec));
  };
  for (const std::vector<int>& rows : {std::vector{1, 0, 1}, {0, 17, 3}, {70, 1, 140}}) {
    for (const DType dtype : kTypes) {
      add({rows, 48, 80, dtype});
      add({rows, 37, 29, dtype, /*packed=*/false});
    }
    // gpt-oss's 2880 is 64 times an odd number.
    add({.group_rows = rows,
         .outputs = 64,
         .inputs = 192,
         .quantization = {Encoding::kE2m1, 1, kMxBlock}});
    add({.group_rows = rows,
         .outputs = 40,
         .inputs = 80,
         .quantization = {Encoding::kE4m3, 8, 64}});
  }
  for (const DType dtype : kTypes) {
    for (const int rows : {1, 35}) {
      cases.push_back(BiasedRouterCase({rows, 80, dtype}, 32, DType::kBf16));
      cases.push_back(BiasedRouterCase({rows, 1056, dtype}, 7, DType::kF32));
    }
  }
  return cases;
}

}  // namespace lockstep::check
