// The checks that a real GPU meets, against backends that are wrong in known ways.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <set>
#include <utility>

#include "kernels/check/self_check.h"
#include "kernels/cuda/device_backend.h"
#include "tests/cuda_emulator/emulator.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/cuda/real_sizes.h"
#include "tests/kernels/cuda/step_probe.h"
#include "tests/kernels/fake_backend.h"

namespace lockstep::check {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;
using testing::StartsWith;

// Hopper's reference, with some harm done after each MatMul.
class TamperedMatMul : public FakeOps {
 public:
  explicit TamperedMatMul(std::function<void(const MatMulArgs&)> tamper)
      : tamper_(std::move(tamper)) {}

  void MatMul(const MatMulArgs& args) override {
    ReferenceOps::MatMul(args);
    tamper_(args);
  }

 private:
  std::function<void(const MatMulArgs&)> tamper_;
};

void FlipLastBit(const Matrix& out, int row, int col) {
  *static_cast<uint8_t*>(out.Address(row, col)) ^= 1;
}

std::vector<std::string> WrongSmallGemms(TamperedMatMul ops) {
  FakeBackend backend(std::move(ops));
  return WrongGemms(backend, Arithmetic::kHopper, kSmallMoeShape, {70});
}

TEST(SampledGemms, CatchSplitKInEveryShape) {
  const auto split = [](const MatMulArgs& args) {
    if (args.out.dtype != DType::kF32) return;
    // Each half of K is summed alone, with zeros in place of the other half of x.
    std::vector<float> sums(static_cast<size_t>(args.out.rows) * args.out.cols);
    for (const bool first_half : {true, false}) {
      std::vector<Bf16> values(static_cast<size_t>(args.x.rows) * args.x.cols);
      MatMulArgs half = args;
      half.x.data = values.data();
      for (int i = 0; i < std::ssize(values); ++i) {
        const int row = i / args.x.cols, col = i % args.x.cols;
        half.x.Set(row, col,
                   (col < args.x.cols / 32 * 16) == first_half ? args.x.Get(row, col) : 0);
      }
      ReferenceOps(Arithmetic::kHopper).MatMul(half);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<float*>(args.out.data)[i];
    }
    std::ranges::copy(sums, static_cast<float*>(args.out.data));
  };
  EXPECT_THAT(WrongSmallGemms(TamperedMatMul(split)),
              ElementsAre(StartsWith("MatMul to fp32, qkv"), StartsWith("MatMul to fp32, o_proj"),
                          StartsWith("MatMul to fp32, gate_up"), StartsWith("MatMul to fp32, down"),
                          StartsWith("MatMul to fp32, lm_head")));
}

TEST(SampledGemms, CatchOneBitInTheLastOutput) {
  const auto lines = WrongSmallGemms(TamperedMatMul([](const MatMulArgs& args) {
    if (args.out.cols == kSmallMoeShape.vocabulary) {
      FlipLastBit(args.out, args.out.rows - 1, args.out.cols - 1);
    }
  }));
  EXPECT_THAT(lines, SizeIs(2));
  EXPECT_THAT(lines, Each(ContainsRegex("lm_head.*: 1 of 4096 .* row 69, column 599 ")));
}

TEST(SampledGemms, CatchOneWrongTileAwayFromTheEdges) {
  const auto lines = WrongSmallGemms(TamperedMatMul([](const MatMulArgs& args) {
    for (int i = 0; i < 16 * 16; ++i) FlipLastBit(args.out, 32 + i / 16, 16 + i % 16);
  }));
  EXPECT_THAT(lines, SizeIs(10));
  EXPECT_THAT(lines, Contains(StartsWith("GatedMatMul to bf16, gate_up")));
}

// Scale is wrong. With `fatal`, it also leaves the device unusable.
struct BrokenScale : FakeOps {
  explicit BrokenScale(bool fatal) : fatal(fatal) {}
  void Scale(const ScaleArgs& args) override {
    if (args.x.rows > 0) args.x.Set(0, args.x.cols, 0);
    if (fatal) device->fault = absl::InternalError("an illegal address");
  }
  bool fatal;
};

std::vector<OpCase> TwoScalesAmongAdds() {
  return {AddCase({2, 16}, 1), ScaleCase({2, 16}, 2, 1), AddCase({3, 16}, 1),
          ScaleCase({3, 16}, 2, 1)};
}

TEST(ConformanceRun, GoesOnAfterACaseThatFails) {
  FakeBackend backend(BrokenScale(/*fatal=*/false));
  EXPECT_THAT(Nonconforming(backend, Arithmetic::kHopper, TwoScalesAmongAdds()),
              ElementsAre(StartsWith("Scale bf16 2x16"), StartsWith("Scale bf16 3x16")));
}

TEST(ConformanceRun, EndsAtADeviceFault) {
  FakeBackend backend(BrokenScale(/*fatal=*/true));
  EXPECT_THAT(Nonconforming(backend, Arithmetic::kHopper, TwoScalesAmongAdds()),
              ElementsAre(ContainsRegex("^Scale bf16 2x16.*illegal address.* 2 more could not")));
}

TEST(SelfCheckOfHybridOps, NamesTheOpWhoseKernelDoesNothing) {
  for (const auto& [kernel, op] : {std::pair{"CausalConv/any", "CausalConv"},
                                   {"DeltaRule/decode/128", "DeltaRule"},
                                   {"WindowAttention/256", "window 20"},
                                   {"AttentionBf16/wide", "heads of 256"}}) {
    const auto gpu = cuda::MakeBackend(emulator::MakeDevice({.idle_kernels = kernel})).value();
    EXPECT_THAT(SelfCheck(*gpu).status().message(), testing::HasSubstr(op)) << kernel;
  }
}

// Hopper's tensor core, but for the lowest exponent to which it aligns.
reference::TensorCore HopperDownTo(int exponent) {
  reference::TensorCore core = reference::kHopperTensorCore;
  core.lowest_exponent = exponent;
  return core;
}

std::unique_ptr<Backend> GpuWith(const reference::TensorCore& core) {
  return cuda::MakeBackend(emulator::MakeDevice({.tensor_core = core})).value();
}

TEST(UnconfirmedRange, FailsOnlyTheCasesThatAreSetApart) {
  const auto gpu = GpuWith(HopperDownTo(-126));
  const auto wrong = Nonconforming(*gpu, Arithmetic::kHopper, Fp8Cases());
  EXPECT_FALSE(wrong.empty());
  for (const std::string& line : wrong) {
    EXPECT_TRUE(std::ranges::any_of(BeyondRecords(Fp8Cases()), [&](const OpCase& op) {
      return line.starts_with(op.name);
    })) << line;
  }
}

TEST(UnconfirmedRange, IsFarFromTheCasesOfHugeScales) {
  EXPECT_THAT(Nonconforming(*GpuWith(HopperDownTo(-100)), Arithmetic::kHopper, HugeScaleCases()),
              IsEmpty());
}

TEST(StepProbe, TellsEachLowestExponentFromTheOthers) {
  for (int actual = -126; actual >= -134; --actual) {
    const auto probed = ProbeSteps(*GpuWith(HopperDownTo(actual)), 16).value();
    for (int model = -126; model >= -134; --model) {
      EXPECT_EQ(Disagreements(probed, HopperDownTo(model)).empty(), model == actual)
          << "a GPU with " << actual << " and a model with " << model;
    }
  }
}

TEST(StepProbe, MakesTheAccumulatorsThatItMeansTo) {
  std::set<uint32_t> accumulators;
  const auto probed = ProbeSteps(*GpuWith(reference::kHopperTensorCore), 16).value();
  for (const ProbedSteps& steps : probed) {
    for (const StepRecord& record : steps.records) accumulators.insert(record.c);
  }
  EXPECT_THAT(accumulators, testing::IsSupersetOf({0x00000000u, 0x00000001u, 0x807fffffu,
                                                   0x00800000u, 0x7f7fffffu, 0xff800000u}));
}

TEST(StepProbe, SavesTheDevicesOwnResultsWhereTheModelDiffers) {
  for (const auto& model : {reference::kHopperTensorCore, reference::kAmpereTensorCore}) {
    const reference::TensorCore actual{model.products, model.fraction_bits, -126};
    const auto probed = ProbeSteps(*GpuWith(actual), model.products).value();
    EXPECT_THAT(Disagreements(probed, model), Contains(StartsWith("alignment of tiny terms: ")));

    const std::string path = testing::TempDir() + "/records_" + std::to_string(getpid());
    ASSERT_EQ(SaveRecords(probed, path), absl::OkStatus());
    std::ifstream file(path);
    const ProbedSteps read{"all", ReadStepRecords(file, model.products)};
    std::remove(path.c_str());

    std::vector<StepRecord> saved;
    for (const auto& [topic, records] : probed) {
      saved.insert(saved.end(), records.begin(), records.end());
    }
    EXPECT_TRUE(read.records == saved);
    EXPECT_THAT(Disagreements({read}, actual), IsEmpty());
    EXPECT_THAT(Disagreements({read}, model), SizeIs(1));
  }
}

}  // namespace
}  // namespace lockstep::check
