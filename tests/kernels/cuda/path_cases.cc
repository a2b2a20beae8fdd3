#include "tests/kernels/cuda/path_cases.h"

#include <utility>

namespace lockstep::check {
namespace {

constexpr DType kBf16 = DType::kBf16;
constexpr DType kF32 = DType::kF32;
constexpr Quantization kFp8{Encoding::kE4m3, 24, 64};
constexpr Quantization kMxfp4{Encoding::kE2m1, 1, kMxBlock};
constexpr int kLongest = 1 << 20;  // a graph's bound on the length

// Dense with the accumulators kept, then grouped, gathered and gated. No size is a whole number of
// tiles, and K goes round the ring of stages.
std::vector<OpCase> Gemms(int rows, int outputs, int inputs, Quantization quantization = {}) {
  return {MatMulCase({.group_rows = {rows},
                      .outputs = outputs + 1,
                      .inputs = inputs,
                      .quantization = quantization},
                     kF32),
          GatedMatMulCase({.group_rows = {rows + rows / 2, 0, rows + rows / 2},
                           .outputs = outputs,
                           .inputs = inputs,
                           .bias = true,
                           .gather = true,
                           .quantization = quantization})};
}

// Each way in which x arrives and results leave, with edges in every direction.
std::vector<OpCase> WgmmaGemms() {
  return {
      MatMulCase({.group_rows = {35}, .outputs = 257, .inputs = 272, .bias = true}, kF32),
      MatMulCase({{200, 0, 3}, 264, 64}, kBf16),
      MatMulCase({.group_rows = {17}, .outputs = 259, .inputs = 64, .gather = true}, kBf16),
      GatedMatMulCase(
          {.group_rows = {67, 0, 2}, .outputs = 144, .inputs = 144, .bias = true, .gather = true}),
      GatedMatMulCase({.group_rows = {17, 18},
                       .outputs = 128,
                       .inputs = 64,
                       .bias = true,
                       .limit = 1.5f,
                       .group_biases = true,
                       .form = SwiGluForm::kOai}),
      BlockMatMulCase({20, 2, 256, 272, 80, 96})};
}

// K ends within a slice, where the extreme scales must not reach the zeros.
std::vector<OpCase> QuantizedWgmmaGemms(int inputs, Quantization quantization) {
  return {MatMulCase({.group_rows = {49},
                      .outputs = 257,
                      .inputs = inputs,
                      .quantization = quantization,
                      .scales = Scales::kExtreme},
                     kF32),
          GatedMatMulCase({.group_rows = {70, 29},
                           .outputs = 144,
                           .inputs = inputs,
                           .bias = true,
                           .gather = true,
                           .quantization = quantization})};
}

// Heads that are as wide as the widest tile, and heads that straddle tiles.
std::vector<OpCase> Projections(int rows, int inputs) {
  return {ProjectQkvCase({rows, 128}, {1, 128, 64, /*rope_fp32=*/true, /*norm=*/true}, inputs),
          ProjectQkvCase({rows, 144}, {1, 48, 48}, inputs)};
}

// Wide heads, with columns after v. In the second, a tile holds both the end of v and some of
// those.
std::vector<OpCase> WideProjections(int rows, int inputs) {
  return {ProjectQkvCase(
              {rows, 256},
              {.kv_heads = 1, .head_dim = 256, .rotary_dim = 64, .norm = true, .rounds_once = true},
              inputs, /*further=*/256),
          ProjectQkvCase({rows, 144}, {1, 144, 144}, inputs, /*further=*/144)};
}

// The samples of one prompt, each a few tokens further than the one before.
AttentionSpec Group(int samples, int prompt, int heads, int kv_heads, int head_dim) {
  AttentionSpec spec{{}, heads, kv_heads, head_dim, 16};
  for (int i = 0; i < samples; ++i) {
    spec.sequences.push_back({1, prompt + 1 + 3 * i});
    spec.common_keys.push_back(i > 0 ? prompt - 1 : 0);
  }
  return spec;
}

std::vector<OpCase> HeadSizes(DType dtype) {
  std::vector<OpCase> cases;
  for (int head_dim : {16, 48, 80, 112}) {
    cases.push_back(AttentionCase({{{7, 70}, {1, 520}}, 4, 2, head_dim, 5, dtype}));
  }
  return cases;
}

// More sequences than a warp has lanes.
AttentionSpec Crowd() {
  AttentionSpec spec{{}, 2, 1, 64, 16};
  for (int i = 0; i < 70; ++i) spec.sequences.push_back({1 + i % 3, i == 39 ? 700 : 3 + i});
  return spec;
}

OpCase Windowed(std::vector<Sequence> sequences, int heads, int head_dim, int window) {
  return AttentionCase({.sequences = std::move(sequences),
                        .heads = heads,
                        .kv_heads = 1,
                        .head_dim = head_dim,
                        .block_size = 16,
                        .planned = false,
                        .window = window,
                        .sinks = true});
}

using enum RecurrentLayout::Start;

// More prefills than the delta rule's grid has room for, among more sequences than a warp has
// lanes.
RecurrentLayout RecurrentCrowd() {
  RecurrentLayout layout;
  for (int i = 0; i < 36; ++i) {
    layout.sequences.push_back({1 + i % 2, i == 20 ? kPrevious : kInPlace});
  }
  return layout;
}

// The first store overwrites the start, from several tiles of tokens away.
RecurrentLayout Overwriting() { return {{{50, kInPlace}, {1, kInPlace}}, 41}; }

}  // namespace

std::vector<Path> SmallPaths() {
  return {
      {"GemmBf16/192x256", 1, WgmmaGemms()},
      {"GemmBf16/128x128", 1, Gemms(135, 80, 272)},
      {"GemmBf16/64x64", 1, Gemms(40, 80, 336)},
      {"GemmBf16/32x64", 1, Gemms(21, 80, 656)},
      {"GemmBf16/16x64", 1, Gemms(9, 80, 656)},
      {"GemmBf16/16x16", 132, Gemms(9, 48, 1296)},
      // Eleven row tiles: a whole band of them, and part of another.
      {"GemmBf16/16x64", 132, Gemms(170, 80, 32)},
      {"GemmBf16/128x128", 1, {BlockMatMulCase({135, 2, 48, 64, 80, 96})}},
      {"GemmBf16/64x64", 1, {BlockMatMulCase({50, 3, 80, 80, 48, 64})}},
      {"GemmBf16/16x16", 132, {BlockMatMulCase({3, 2, 32, 48, 272, 272})}},
      {"GemmE4m3/176x256", 1, QuantizedWgmmaGemms(144, kFp8)},
      {"GemmE2m1/176x256", 1, QuantizedWgmmaGemms(160, kMxfp4)},
      {"GemmE4m3/64x128", 1, Gemms(70, 80, 400, kFp8)},
      {"GemmE4m3/32x64", 1, Gemms(21, 80, 656, kFp8)},
      {"GemmE2m1/32x64", 1, Gemms(21, 80, 1056, kMxfp4)},
      {"GemmE4m3/16x64", 132, Gemms(13, 80, 656, kFp8)},
      {"GemmE2m1/64x128", 1, Gemms(50, 80, 544, kMxfp4)},
      {"GemmE2m1/16x64", 132, Gemms(13, 48, 1056, kMxfp4)},
      {"GemmQkv/128x128", 1, Projections(135, 32)},
      {"GemmQkv/64x64", 1, Projections(50, 32)},
      {"GemmQkv/32x64", 1, Projections(21, 32)},
      {"GemmQkv/16x64", 132, Projections(21, 32)},
      {"GemmQkv/16x16", 132, Projections(21, 256)},
      {"GemmQkv/128x128/wide", 1, WideProjections(70, 16)},
      {"GemmQkv/64x64/wide", 1, WideProjections(40, 16)},
      {"GemmQkv/32x64/wide", 1, WideProjections(21, 16)},
      {"GemmQkv/16x64/wide", 132, WideProjections(3, 32)},
      {"GemmQkv/16x16/wide", 132, WideProjections(3, 256)},
      {"PrepareQkv/wide",
       4,
       {PrepareQkvCase(
           {9, 352}, {1, 176, 176, /*rope_fp32=*/false, /*norm=*/true, /*high_precision=*/true})}},
      {"GemmBf16/192x256", 4, {ProjectQkvCase({513, 128}, {1, 64, 64}, 64)}},
      {"PrepareQkv", 4, {ProjectQkvCase({513, 16}, {1, 16, 16}, 16)}},
      // The logits of hyper-connections, and a row with more chunks than a block has warps.
      {"RouterLogits/long",
       132,
       {RouterLogitsCase({2, 16384}, 24, kF32), RouterLogitsCase({1, 33040, kF32}, 4, kF32)}},
      {"RouterLogits/32x32",
       1,
       {RouterLogitsCase({17, 4112}, 4, kF32), RouterLogitsCase({35, 1072}, 37, kF32),
        RouterLogitsCase({19, 336, kF32}, 5, kBf16),
        FusedRouterCase({35, 48}, 40, kF32, {Scoring::kSigmoid, 4, true, 4, 2})}},
      {"RouterLogits/16x16",
       16,
       {RouterLogitsCase({19, 1072}, 21, kF32), RouterLogitsCase({19, 592, kF32}, 17, kBf16),
        RouterDispatchCase({19, 48}, 40, {Scoring::kSoftmax, 4})}},
      // More choices than a warp has lanes, and as many slots as it has.
      {"RouterLogits/4x4",
       132,
       {RouterLogitsCase({7, 3088}, 21, kF32), RouterLogitsCase({3, 1584, kF32}, 5, kF32),
        FusedRouterCase({5, 48}, 141, kBf16, {Scoring::kSoftmax, 35}),
        RouterDispatchCase({4, 48}, 141, {Scoring::kSoftmax, 8})}},
      // Every size of a batch of terms, and more terms than a warp has lanes.
      {"AddNorm", 4, {AddNormCase({2, 48}, /*dense=*/true, /*top_k=*/47, 1)}},
      // So many rows that a thread takes several quads.
      {"AddNorm", 1, {AddNormCase({3, 1040}, /*dense=*/true, /*top_k=*/0, 0.22f)}},
      {"DecodeAttention", 4, HeadSizes(kBf16)},
      {"AttentionF32", 4, HeadSizes(kF32)},
      {"DecodeAttention",
       1,
       {AttentionCase(Crowd()),
        // More spans than blocks, so that blocks take work in turn.
        AttentionCase({{{1, 3100}, {1, 5}}, 2, 2, 64, 16}),
        // More spans than a merge takes at once.
        AttentionCase({{{1, 8300}}, 1, 1, 16, 16}),
        // More heads to a KV head than a block has rows.
        AttentionCase({{{1, 600}, {2, 9}}, 72, 1, 16, 16})}},
      // Rows that fill a block, that straddle its tiles, and more samples than it has rows for.
      {"DecodeAttention",
       1,
       {AttentionCase(Group(8, 600, 8, 1, 128)), AttentionCase(Group(6, 520, 24, 2, 32)),
        AttentionCase(Group(5, 513, 20, 1, 16)), AttentionCase(Group(70, 513, 1, 1, 16))}},
      // Blocks take tiles of rows from the queue, and reuse their totals.
      {"AttentionBf16/wide", 1, {AttentionCase({{{2, 513}, {70, 70}, {1, 9}}, 2, 2, 144, 16})}},
      {"DecodeAttention/wide",
       1,
       {AttentionCase(Group(6, 520, 8, 1, 160)), AttentionCase({{{1, 4100}}, 9, 1, 144, 16})}},
      {"AttentionF32/wide", 4, {AttentionCase({{{2, 70}}, 2, 1, 208, 5, kF32})}},
      // Two tiles of heads, and windows over three spans and over two.
      {"WindowAttention/64", 4, {Windowed({{1, 1100}, {2, 9}, {1, 3}}, 20, 16, 700)}},
      {"WindowAttention/128",
       4,
       {Windowed({{1, 530}}, 3, 128, 128), Windowed({{1, 530}}, 9, 128, 70)}},
      {"WindowAttention/256",
       4,
       {Windowed({{1, 530}}, 3, 256, 128), Windowed({{1, 530}}, 9, 256, 70)}},
      {"CausalConv/4",
       4,
       {CausalConvCase(RecurrentCrowd(), 16, 4, kBf16),
        CausalConvCase(Overwriting(), 528, 4, kBf16)}},
      {"CausalConv/any", 4, {CausalConvCase(Overwriting(), 16, 7, kF32)}},
      // A head's last slice of columns is partly empty.
      {"DeltaRule/prefill/128", 4, {DeltaRuleCase({Overwriting(), 1, 1, 128, 48})}},
      {"DeltaRule/decode/128",
       4,
       {DeltaRuleCase({{{{1, kInPlace}, {1, kNew}}}, 2, 4, 128, 80, kF32})}},
      {"DeltaRule/prefill/any", 4, {DeltaRuleCase({RecurrentCrowd(), 1, 1, 16, 16})}},
      {"DeltaRule/decode/any",
       4,
       {DeltaRuleCase({{{{1, kStored}, {1, kPrevious}}}, 1, 1, 112, 80})}},
      {"GatedNorm/warp", 4, {GatedNormCase({3, 640}, 128)}},
      {"SigmoidGate/row", 4, {SigmoidGateCase({2, 2880}, /*weighted=*/true)}},
      // More spans than blocks, then more queries than a warp has lanes.
      {"MergeSparseSpans",
       1,
       {SparseAttentionCase({{{{1, 3100}, {1, 5}, {1, 520}}, 16, kLongest}, 19, 16, 16, 1})}},
      {"MergeSparseSpans",
       132,
       {SparseAttentionCase({{{{35, 35}, {2, 513}}, 16}, 2, 336, 320, 1, 0, 0, true})}},
      // So many queries that each block walks its own spans.
      {"SparseAttentionBf16",
       1,
       {SparseAttentionCase({{{{8, 516}}, 16, kLongest}, 3, 32, 16, 1, 0, 0, true})}},
      // A block takes several tiles of keys in turn, or leaves at once.
      {"Select/bf16", 1, {SelectCase({{{{3, 1400}, {2, 140}}, 16, 100'000}, 32, 48, 1, 100})}},
      {"Select/bf16", 4, {SelectCase({{{{1, 40}}, 16}, 256, 128, 1, 9})}},
      {"Select/f32", 1, {SelectCase({{{{3, 1400}}, 16}, 32, 16, 1, 100, kF32})}},
      {"Dispatch", 4, {DispatchCase(1100, 8, 12, 12)}},
      // Rows in parts, which start at every place in a quad.
      {"Sample",
       132,
       {SampleCase({24, 3001}, /*keep=*/true), UntruncatedSampleCase({8, 17001}),
        UntruncatedSampleCase({40, 2049, kF32}),
        UntruncatedSampleCase({40, 2049, kBf16, Flavor::kExtreme})}},
      {"LogProbs", 132, {LogProbsCase({5, 17001}, /*top=*/3), LogProbsCase({9, 2049, kF32}, 0)}},
      // So many ties that the cut falls among them, and a select needs the digits of the ids.
      {"Sample", 4, {SampleCase({24, 9001, kBf16, Flavor::kTied})}},
  };
}

OpCase EveryGateCase(bool plain) {
  constexpr int kRows = 64, kOutputs = 1024;
  // Row r of x picks column r of each weight. An infinity or a NaN spoils its output in every row,
  // but those share their outputs with one another.
  const auto run = [plain](Rig& rig, RowRange rows) {
    const Weight shape{.rows = kOutputs, .cols = kRows};
    const auto gate = [](int output, int row) {
      return FloatOf(static_cast<uint32_t>(output * kRows + row) << 16);
    };
    // Finite, and of any size.
    const auto up = [&](int output, int row) { return plain ? 1 : gate(output * 389 % 510, row); };
    const Matrix out = rig.Output(rows.count, kOutputs, kBf16);
    rig.ops().GatedMatMul(
        {.x = rig.Input(rows, kRows, kBf16,
                        [](int row, int col) { return row == col ? 1.0f : 0.0f; }),
         .gate = rig.MakeWeight(shape, gate),
         .up = rig.MakeWeight(shape, up),
         .out = out});
    rig.Collect(out);
  };
  return {.name = "GatedMatMul bf16 with every gate",
          .rows = kRows,
          .run = run,
          .widths = {kRows, kOutputs}};
}

std::vector<OpCase> ManyExpertCases() {
  GemmSpec spec{.group_rows = std::vector<int>(70), .outputs = 144, .inputs = 96};
  for (int i = 0; i < std::ssize(spec.group_rows); ++i) {
    spec.group_rows[i] = i < 14 ? 16 * i : i % 5 * 18;
  }
  std::vector<OpCase> cases;
  for (const Quantization quantization : {{}, kFp8, kMxfp4}) {
    spec.quantization = quantization;
    spec.gather = quantization != kFp8;
    cases.push_back(GatedMatMulCase(spec));
  }
  return cases;
}

std::vector<OpCase> FullGpuCases() {
  std::vector<OpCase> cases = {
      RouterLogitsCase({300, 1072}, 128, kF32),
      UntruncatedSampleCase({8, 151936}),
      LogProbsCase({8, 151936}, /*top=*/2),
      FusedRouterCase({1000, 256}, 128, kF32, {Scoring::kSoftmax, 8, true}),
      AttentionCase({{{1, 9000}, {300, 700}, {1, 40}}, 8, 1, 128, 16}),
      AttentionCase(Group(40, 2048, 32, 4, 128)),
      ProjectQkvCase({256, 4096}, {4, 128, 128, /*rope_fp32=*/true, /*norm=*/true}, 64),
      RouterDispatchCase({512, 64}, 128, {Scoring::kSoftmax, 8, true}),
      SparseAttentionCase({{{{1, 2500}, {1, 40}}, 64, kLongest}, 64, 576, 512, 1, 2048}),
      SparseAttentionCase({{{{1100, 1100}}, 64}, 16, 32, 32, 4, 0, 300, true}),
      SelectCase({{{{2, 20000}, {60, 100}}, 64, kLongest}, 32, 128, 1, 2048})};
  for (const auto& gemms :
       {Gemms(520, 3088, 272), Gemms(40, 7696, 336), Gemms(21, 7696, 656), Gemms(9, 7696, 656),
        Gemms(130, 4112, 272, kFp8), Gemms(130, 4112, 288, kMxfp4)}) {
    cases.insert(cases.end(), gemms.begin(), gemms.end());
  }
  return cases;
}

std::vector<OpCase> RealRecurrenceCases() {
  const RecurrentLayout prefill{{{150, kInPlace}, {1, kInPlace}, {20, kPrevious}}, 128};
  RecurrentLayout decode;
  decode.sequences.assign(12, {1, kInPlace});
  std::vector<OpCase> cases = {GatedNormCase({70, 4096}, 128)};
  for (const RecurrentLayout& layout : {prefill, decode}) {
    cases.push_back(CausalConvCase(layout, 8192, 4, kBf16));
    cases.push_back(DeltaRuleCase({layout, 16, 32, 128, 128}));
  }
  return cases;
}

std::vector<OpCase> RealAttentionCases() {
  const QkvSpec qwen{.kv_heads = 2,
                     .head_dim = 256,
                     .rotary_dim = 64,
                     .rope_fp32 = true,
                     .norm = true,
                     .rounds_once = true};
  AttentionSpec full = Group(9, 600, 64, 8, 64);
  full.sinks = true;
  AttentionSpec sliding{.sequences = {{60, 660}},
                        .heads = 64,
                        .kv_heads = 8,
                        .head_dim = 64,
                        .block_size = 16,
                        .planned = false,
                        .window = 128,
                        .sinks = true};
  for (int i = 0; i < 20; ++i) sliding.sequences.push_back({1, 1 + 97 * i});
  return {ProjectQkvCase({64, 4096}, qwen, 64, /*further=*/4096),
          SigmoidGateCase({64, 4096}, /*weighted=*/false),
          AttentionCase({{{20, 530}, {1, 3000}}, 16, 2, 256, 16}),
          // More tiles of rows than an H100 runs at once.
          AttentionCase({std::vector<Sequence>(140, {2, 5}), 16, 2, 256, 16}),
          AttentionCase(Group(9, 1030, 16, 2, 256)), AttentionCase(full), AttentionCase(sliding)};
}

std::vector<OpCase> RealExpertCases() {
  std::vector<OpCase> cases = {BiasedRouterCase({64, 2880}, 32, kBf16),
                               SigmoidGateCase({64, 2048}, /*weighted=*/true),
                               RouterDispatchCase({64, 2048}, 512, {Scoring::kSoftmax, 10, true})};
  for (const auto& [rows, outputs] : {std::pair{1, 2880}, {30, 192}, {70, 192}}) {
    const GemmSpec gpt_oss{.group_rows = {rows, rows + 1},
                           .outputs = outputs,
                           .inputs = 2880,
                           .bias = true,
                           .gather = true,
                           .limit = 7,
                           .quantization = kMxfp4,
                           .group_biases = true,
                           .form = SwiGluForm::kOai};
    cases.push_back(GatedMatMulCase(gpt_oss));
  }
  return cases;
}

}  // namespace lockstep::check
