// The conformance suite on every target, and the edges of this backend's own blocks.

#include <gmock/gmock.h>

#include <limits>
#include <utility>

#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cpu/dot_model.h"

namespace lockstep {
namespace {

using check::Flavor;
using check::OpCase;
using testing::AllOf;
using testing::HasSubstr;

constexpr DType kBf16 = DType::kBf16;
constexpr DType kF32 = DType::kF32;

// Every GEMM that can takes the bf16 dot instruction, or the model of it.
absl::StatusOr<std::unique_ptr<Backend>> MakeWithDots(const std::string& target,
                                                      cpu::DotModel model) {
  auto backend = MakeCpuBackend({.threads = 3, .target = target, .dot_model = model});
  if (backend.ok()) (*backend)->device().UseBf16Dot(DotUse::kAlways);
  return backend;
}

std::vector<Subject> CpuSubjects() {
  std::vector<Subject> subjects;
  for (const std::string& target : CpuTargets()) {
    for (const int threads : {1, 3}) {
      subjects.push_back({.name = target + "_threads" + std::to_string(threads),
                          .make = [=] { return MakeCpuBackend({threads, target}); },
                          .arithmetic = Arithmetic::kFma});
    }
    subjects.push_back({.name = target + "_dot_model",
                        .make = [=] { return MakeWithDots(target, IntelDot); },
                        .arithmetic = Arithmetic::kFma});
    if (MakeWithDots(target, nullptr).value()->device().HasBf16Dot()) {
      subjects.push_back({.name = target + "_dot",
                          .make = [=] { return MakeWithDots(target, nullptr); },
                          .arithmetic = Arithmetic::kFma});
    }
    for (const Arithmetic gpu : {Arithmetic::kHopper, Arithmetic::kAmpere}) {
      subjects.push_back({.name = target + "_" + NameOf(gpu),
                          .make = [=] { return MakeCpuBackend({3, target, gpu}); },
                          .arithmetic = gpu});
    }
  }
  return subjects;
}

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, testing::ValuesIn(CpuSubjects()), SubjectName);

std::string ErrorOf(const CpuOptions& options) {
  return std::string(MakeCpuBackend(options).status().message());
}

TEST(CpuBackend, TakesTheBestTargetUnlessOneIsNamed) {
  EXPECT_EQ(MakeCpuBackend({.threads = 3}).value()->device().Description(),
            CpuTargets()[0] + ", 3 threads");
  EXPECT_EQ(MakeCpuBackend({.target = "portable"}).value()->device().Description(),
            "portable, 1 thread");
}

TEST(CpuBackend, RefusesBadOptionsByName) {
  EXPECT_THAT(ErrorOf({.threads = 0}), HasSubstr("threads: 0"));
  EXPECT_THAT(ErrorOf({.threads = 100'000}), HasSubstr("threads: 100000"));
  EXPECT_THAT(ErrorOf({.arithmetic = Arithmetic::kUnknown}), HasSubstr("arithmetic: unknown"));
  EXPECT_THAT(ErrorOf({.target = "MMX"}), AllOf(HasSubstr("\"MMX\""), HasSubstr("portable")));
}

TEST_P(Conformance, EveryTileHeightEqualsTheReference) {
  std::vector<int> group_rows;
  for (int rows = 1; rows <= 14; ++rows) group_rows.push_back(rows);
  ExpectConforms({check::MatMulCase({group_rows, 170, 21, kBf16}, kF32),
                  check::MatMulCase({group_rows, 170, 21, kF32}, kF32)});
}

TEST_P(Conformance, GemmsResumeAcrossBlocksOfK) {
  std::vector<OpCase> cases;
  for (const bool packed : {false, true}) {
    cases.push_back(check::MatMulCase({{2}, 70, 8211, kBf16, packed}, kF32));
    cases.push_back(check::MatMulCase({{96}, 17, 1043, kBf16, packed}, kF32));
    cases.push_back(check::GatedMatMulCase({{1, 50}, 33, 1001, kF32, packed, true, true}));
  }
  ExpectConforms(cases);
}

TEST_P(Conformance, WideGemmsEqualTheReferenceAcrossBlocksOfColumns) {
  ExpectConforms({check::MatMulCase({{1, 0, 13}, 1100, 40, kBf16, true, true}, kF32),
                  check::GatedMatMulCase({{3, 7}, 530, 40, kBf16, false, true})});
}

TEST_P(Conformance, AttentionEqualsTheReferenceInAnyDivisionIntoBlocks) {
  ExpectConforms({
      // Several KV heads in a block, with some left over.
      check::AttentionCase({{{1, 700}, {2, 130}, {1, 1}, {20, 20}}, 14, 7, 48, 16, kF32}),
      check::AttentionCase({{{1, 1540}}, 10, 5, 16, 16}),
      // A block ends within a query's heads, and the next lies across the edge of a span.
      check::AttentionCase({{{30, 520}}, 7, 1, 16, 16}),
      // One query's heads fill more than a block.
      check::AttentionCase({{{2, 66}}, 100, 1, 8, 0}),
  });
}

TEST_P(Conformance, WindowsEqualTheReferenceInAnyDivisionIntoBlocks) {
  const auto windowed = [](std::vector<check::Sequence> sequences, int heads, int window) {
    return check::AttentionCase({.sequences = std::move(sequences),
                                 .heads = heads,
                                 .kv_heads = heads,
                                 .head_dim = 8,
                                 .block_size = 16,
                                 .planned = false,
                                 .window = window,
                                 .sinks = true});
  };
  ExpectConforms({
      // A block's first rows see nothing of its last span, and its last rows nothing of its first.
      windowed({{100, 570}}, 1, 3),
      // Threads share the spans, which begin far from the first.
      windowed({{1, 2100}}, 3, 530),
      windowed({{2, 70}}, 1, std::numeric_limits<int>::max()),
  });
}

TEST_P(Conformance, DeltaRuleEqualsTheReferenceInAnyDivisionIntoStrips) {
  using enum check::RecurrentLayout::Start;
  const check::RecurrentLayout layout{{{17, kInPlace}, {16, kStored}, {1, kPrevious}}, 16};
  ExpectConforms({
      // Threads take whole key heads, and then parts of one.
      check::DeltaRuleCase({layout, 7, 14, 32, 40}),
      check::DeltaRuleCase({layout, 1, 2, 96, 100}),
  });
}

TEST_P(Conformance, QuantizedGemmsResumeAcrossPiecesOfK) {
  std::vector<OpCase> cases;
  // Blocks of 96 columns straddle the pieces.
  for (const Quantization blocks : {Quantization{Encoding::kE4m3, 64, 96},
                                    {Encoding::kE4m3, 1, 96},
                                    {Encoding::kE4m3, 1, 1 << 20},
                                    {Encoding::kE2m1, 1, kMxBlock}}) {
    const check::Scales scales = blocks.encoding == Encoding::kE4m3 ? check::Scales::kArbitrary
                                                                    : check::Scales::kPowersOfTwo;
    cases.push_back(check::MatMulCase({.group_rows = {1},
                                       .outputs = 70,
                                       .inputs = 4192,
                                       .quantization = blocks,
                                       .scales = scales},
                                      kF32));
    cases.push_back(check::GatedMatMulCase({.group_rows = {13, 50},
                                            .outputs = 17,
                                            .inputs = 1120,
                                            .quantization = blocks,
                                            .scales = scales}));
  }
  ExpectConforms(cases);
}

TEST_P(Conformance, EveryHeightOfAQuantizedGemmEqualsTheReference) {
  const std::vector<int> group_rows = {1, 2, 3, 4, 5, 6, 7, 13};
  for (const Quantization blocks : {Quantization{Encoding::kE4m3, 32, 32},
                                    {Encoding::kE4m3, 1, 32},
                                    {Encoding::kE4m3, 1, 64},
                                    {Encoding::kE2m1, 1, kMxBlock}}) {
    for (const check::Scales scales : {check::Scales::kPowersOfTwo, check::Scales::kExtreme}) {
      ExpectConforms({check::MatMulCase({.group_rows = group_rows,
                                         .outputs = 40,
                                         .inputs = 64,
                                         .quantization = blocks,
                                         .scales = scales},
                                        kF32)});
    }
  }
}

// Among random codes, every run has a zero or a subnormal one. Here they are rare, as in a real
// weight, and some rows are written again with such codes in other places.
OpCase RareSmallCodesCase(int tokens, int inputs) {
  constexpr int kOutputs = 40;
  const auto run = [=](check::Rig& rig, check::RowRange rows) {
    WeightPacker& packer = rig.backend().packer();
    const Quantization blocks{Encoding::kE4m3, 1, inputs};
    const int64_t size = packer.QuantizedSize(kOutputs, inputs, blocks);
    const Weight weight{
        rig.OutputArray<Bf16>(size), kBf16, 1, kOutputs, inputs, size, true, blocks};
    const auto write = [&](uint64_t seed, int first_row, int count) {
      std::vector<uint8_t> codes(count * inputs);
      for (int i = 0; i < count * inputs; ++i) {
        const uint64_t bits = check::Hash(seed, 0, i);
        const bool small = (bits >> 32) % 400 == 0;
        codes[i] = (bits & 0x80) | (small ? (bits >> 8) % 15 : 15 + (bits >> 8) % 112);
      }
      packer.WriteCodes(weight, 0, first_row, count, codes.data());
    };
    write(1, 0, kOutputs);
    std::vector<float> scales(kOutputs);
    for (int row = 0; row < kOutputs; ++row) scales[row] = check::Noise(2)(row, 0);
    packer.WriteScales(weight, 0, scales.data());
    write(3, 5, 14);
    const Matrix out = rig.Output(rows.count, kOutputs, kF32);
    rig.ops().MatMul(
        {.x = rig.Input(rows, inputs, kBf16, check::Noise(4)), .weight = weight, .out = out});
    rig.Collect(out);
  };
  return {absl::StrCat("MatMul of ", tokens, " rows by ", inputs, " E4M3 codes"), tokens, run};
}

TEST_P(Conformance, ScalesForEachRowEqualTheReferenceWhereSmallCodesAreRare) {
  ExpectConforms({RareSmallCodesCase(2, 4208), RareSmallCodesCase(4, 208),
                  RareSmallCodesCase(3, 203), RareSmallCodesCase(14, 1130)});
}

// Each row has one code among zeros, so no other weight can hide it in a sum.
void ExpectEveryCodeDequantizesExactly(Backend& backend, Quantization blocks, int cols) {
  const bool fp8 = blocks.encoding == Encoding::kE4m3;
  const int rows = fp8 ? 256 : 16;
  const int bytes = blocks.CodeBytes(cols);
  std::vector<uint8_t> codes(rows * bytes);
  for (int row = 0; row < rows; ++row) codes[row * bytes + row % bytes] = row;
  const int64_t size = backend.packer().QuantizedSize(rows, cols, blocks);
  const Buffer memory = backend.device().Allocate(size * sizeof(Bf16)).value();
  const Weight weight{memory.get(), kBf16, 1, rows, cols, size, true, blocks};
  backend.packer().WriteCodes(weight, 0, 0, rows, codes.data());

  std::vector<Bf16> ones(cols, ToBf16(1));
  std::vector<float> out(rows);
  for (uint32_t turn = 0; turn < (fp8 ? 1024 : 256); ++turn) {
    // Every sign and exponent, with the greatest fraction and with an arbitrary one.
    const uint32_t fraction = turn < 512 ? 0x7fffff : turn * 2654435761u >> 9;
    const float scale = fp8 ? FloatOf(turn << 23 | fraction) : E8m0ToFloat(turn);
    backend.packer().WriteScales(weight, 0, std::vector<float>(2 * rows, scale).data());
    backend.ops().MatMul({.x = Matrix::Dense(ones.data(), kBf16, 1, cols),
                          .weight = weight,
                          .out = Matrix::Dense(out.data(), kF32, 1, rows)});
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
      for (int col = 0; col < cols; ++col) {
        sum += ToFloat(Dequantize(blocks.encoding, &codes[row * bytes], col, scale));
      }
      ASSERT_TRUE(IsNan(sum) ? IsNan(out[row]) : BitsOf(out[row]) == BitsOf(sum))
          << "code " << row << " by " << scale << " is " << out[row] << ", expected " << sum;
    }
  }
}

TEST_P(Conformance, EveryCodeDequantizesExactlyUnderEveryExponentOfAScale) {
  ExpectEveryCodeDequantizesExactly(*backend_, {Encoding::kE4m3, 128, 128}, 2);
  ExpectEveryCodeDequantizesExactly(*backend_, {Encoding::kE4m3, 1, 128}, 2);
  ExpectEveryCodeDequantizesExactly(*backend_, {Encoding::kE4m3, 1, kMxBlock}, kMxBlock + 2);
  ExpectEveryCodeDequantizesExactly(*backend_, {Encoding::kE2m1, 1, kMxBlock}, kMxBlock);
}

TEST_P(Conformance, SparseOpsEqualTheReferenceInAnyDivisionIntoTasks) {
  ExpectConforms({
      // One query's heads fill more than a block, and its keys more than a span.
      check::SparseAttentionCase({{{{1, 520}}, 16}, 131, 8, 8, 1, 0, 0, true}),
      // Two waves of scores.
      check::SelectCase({{{{30, 9000}, {3, 600}}, 16}, 1, 2, 1, 50}),
  });
}

TEST_P(Conformance, SamplingEqualsTheReferenceAcrossBlocksOfTheVocabulary) {
  ExpectConforms({check::SampleCase({48, 6145, kBf16}), check::SampleCase({48, 6145, kF32}),
                  check::SampleCase({48, 6145, kF32, Flavor::kTied})});
}

}  // namespace
}  // namespace lockstep
