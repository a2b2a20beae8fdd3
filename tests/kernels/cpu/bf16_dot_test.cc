// GEMMs through the bf16 dot instruction. A scalar model stands in for it, so that any machine
// checks the pairing and the guard. cpu_conformance_test.cc runs the whole suite that way too.

#include "kernels/cpu/bf16_dot.h"

#include <gmock/gmock.h>

#include <atomic>
#include <bit>
#include <map>

#include "kernels/check/dot_cases.h"
#include "kernels/check/self_check.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cpu/dot_model.h"

namespace lockstep {
namespace {

using check::DotCase;
using check::DotSpec;
using check::Values;
using check::WithExponents;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

std::atomic<int64_t> dots = 0;

float CountedDot(float sum, uint32_t a, uint32_t b) {
  dots.fetch_add(1, std::memory_order_relaxed);
  return IntelDot(sum, a, b);
}

// Instructions that are not what Intel describes.
float LowerFirst(float sum, uint32_t a, uint32_t b) {
  return IntelDot(sum, std::rotl(a, 16), std::rotl(b, 16));
}
float ProductsFirst(float sum, uint32_t a, uint32_t b) { return sum + IntelDot(0, a, b); }
float FlushingTooMuch(float sum, uint32_t a, uint32_t b) {
  const float result = IntelDot(sum, a, b);
  return std::abs(result) < 0x1p-118f ? 0 : result;
}

// Zero but for the given steps along K, which are the same in every row.
Values Only(const std::map<int, float>& steps) {
  return [=](int, int col) { return steps.contains(col) ? steps.at(col) : 0.0f; };
}

// How many outputs the instruction would get wrong if nothing guarded it.
int WrongWithoutGuard(const DotSpec& spec) {
  int wrong = 0;
  for (int row = 0; row < spec.rows; ++row) {
    for (int output = 0; output < spec.outputs; ++output) {
      float fused = 0, flushed = 0;
      for (int k = 0; k < spec.inputs; ++k) {
        const float x = RoundToBf16(spec.x(row, k)), weight = RoundToBf16(spec.weight(output, k));
        fused = std::fma(x, weight, fused);
        flushed = FlushingFma(x, weight, flushed);
      }
      wrong += BitsOf(fused) != BitsOf(flushed);
    }
  }
  return wrong;
}

class Bf16Dot : public testing::TestWithParam<std::string> {
 protected:
  static std::unique_ptr<Backend> Make(cpu::DotModel model) {
    return MakeCpuBackend({.threads = 2, .target = GetParam(), .dot_model = model}).value();
  }

  void SetUp() override { backend_->device().UseBf16Dot(DotUse::kAlways); }

  // Also expects the reference's bits.
  int64_t DotsOf(const check::OpCase& op) {
    dots = 0;
    EXPECT_THAT(Nonconforming(*backend_, Arithmetic::kFma, {op}), IsEmpty());
    return dots;
  }

  const std::unique_ptr<Backend> backend_ = Make(CountedDot);
};

INSTANTIATE_TEST_SUITE_P(Cpu, Bf16Dot, testing::ValuesIn(CpuTargets()),
                         [](const auto& target) { return target.param; });

TEST_P(Bf16Dot, TakesEveryValueUpToTheEndsOfItsRange) {
  for (const check::OpCase& op : check::DotCases()) EXPECT_GT(DotsOf(op), 0) << op.name;
}

TEST_P(Bf16Dot, TakesPlainGatedAndQuantizedWeights) {
  check::GemmSpec spec{.group_rows = {9, 30}, .outputs = 40, .inputs = 1120, .packed = false};
  EXPECT_GT(DotsOf(check::GatedMatMulCase(spec)), 0);
  spec.packed = true;
  spec.quantization = {Encoding::kE2m1, 1, kMxBlock};
  EXPECT_GT(DotsOf(check::MatMulCase(spec, DType::kF32)), 0);
}

TEST_P(Bf16Dot, LeavesFp32AndOddDepthsAlone) {
  EXPECT_EQ(DotsOf(check::MatMulCase({{20}, 40, 64, DType::kF32}, DType::kF32)), 0);
  EXPECT_EQ(DotsOf(check::MatMulCase({{20}, 40, 63, DType::kBf16}, DType::kF32)), 0);
}

TEST_P(Bf16Dot, GuardKeepsEveryBitThatFlushingWouldChange) {
  const Values large = WithExponents(1, 100, 110);
  const Values subnormal = WithExponents(2, -130, -127);
  const Values one_subnormal = [](int row, int col) { return row == 7 && col == 37 ? 1e-39f : 0; };
  std::vector<DotSpec> specs = {
      {"subnormal inputs", subnormal, large},
      {"subnormal weights", large, subnormal},
      {"one subnormal input", one_subnormal, large},
      {"one subnormal weight", large, one_subnormal},
      {"subnormal products", WithExponents(3, -70, -66), WithExponents(4, -70, -66)},
      // Both products are normal, with the first exponents that the guard refuses.
      {"a difference of 2^-127", Only({{0, 0x1.02p-56f}, {1, 0x1.04p-56f}}),
       Only({{0, 0x1.02p-57f}, {1, -0x1p-57f}})},
  };
  // The last steps are safe in themselves, and lie in another piece of K, or another block of it.
  for (const int inputs : {1100, 4200}) {
    specs.push_back(
        {"a subnormal sum to go on from", Only({{0, 0x1p-30f}}), Only({{0, 0x1p-100f}}), inputs});
    specs.push_back({"a normal sum that cancels to a subnormal one",
                     Only({{0, 0x1p-30f}, {1, 0x1p-30f}, {inputs - 1, 0x1p-30f}}),
                     Only({{0, 0x1p-74f}, {1, 0x1p-97f}, {inputs - 1, -0x1p-74f}}), inputs});
  }
  for (DotSpec& spec : specs) {
    EXPECT_GT(WrongWithoutGuard(spec), 0) << spec.name;
    for (const bool packed : {true, false}) {
      spec.packed = packed;
      DotsOf(DotCase(spec));
    }
  }
}

TEST_P(Bf16Dot, GuardRefusesWhatIsNotFinite) {
  const Values small = WithExponents(1, -40, -30);
  for (const float odd : {kInfinity, -kInfinity, NAN}) {
    EXPECT_EQ(DotsOf(DotCase({"an input that is not finite", Only({{5, odd}}), small})), 0);
    EXPECT_EQ(DotsOf(DotCase({"a weight that is not finite", small, Only({{5, odd}})})), 0);
  }
  EXPECT_EQ(DotsOf(DotCase({"huge products", WithExponents(1, 64, 64), WithExponents(2, 63, 63)})),
            0);
}

TEST_P(Bf16Dot, GuardFollowsWeightUpdates) {
  constexpr int kInputs = 8;
  const int64_t size = backend_->packer().PackedSize(1, kInputs);
  const Buffer memory = backend_->device().Allocate(size * sizeof(Bf16)).value();
  const Weight weight{memory.get(), DType::kBf16, 1, 1, kInputs, size, /*packed=*/true};
  std::vector<Bf16> x(kInputs, ToBf16(0x1p100f));
  for (const float value : {1.0f, 0x1p-130f, 2.0f}) {
    std::vector<Bf16> row(kInputs, ToBf16(value));
    backend_->packer().WriteWeight(weight, 0, 0,
                                   Matrix::Dense(row.data(), DType::kBf16, 1, kInputs));
    float out = 0;
    dots = 0;
    backend_->ops().MatMul({.x = Matrix::Dense(x.data(), DType::kBf16, 1, kInputs),
                            .weight = weight,
                            .out = Matrix::Dense(&out, DType::kF32, 1, 1)});
    EXPECT_EQ(out, 0x1p100f * value * kInputs);
    EXPECT_EQ(dots > 0, value >= 1) << value;
  }
}

TEST_P(Bf16Dot, IsNotUsedBeforeTheSelfCheckAdmitsIt) {
  const std::unique_ptr<Backend> backend = Make(CountedDot);
  dots = 0;
  EXPECT_THAT(Nonconforming(*backend, Arithmetic::kFma, check::DotCases()), IsEmpty());
  EXPECT_EQ(dots, 0);
  const SelfCheckResult result = RunSelfCheck(*backend).value();
  EXPECT_GT(dots, 0);
  EXPECT_EQ(result.dot_refusal, "");
}

TEST_P(Bf16Dot, SelfCheckRefusesAnInstructionWithOtherBitsAndStillPasses) {
  for (const cpu::DotModel model : {LowerFirst, ProductsFirst, FlushingTooMuch}) {
    const std::unique_ptr<Backend> backend = Make(model);
    backend->device().UseBf16Dot(DotUse::kAlways);
    EXPECT_THAT(backend->device().Description(), HasSubstr("bf16 dot products"));
    EXPECT_THAT(Nonconforming(*backend, Arithmetic::kFma, check::DotCases()), Not(IsEmpty()));

    const SelfCheckResult result = RunSelfCheck(*backend).value();
    EXPECT_EQ(result.arithmetic, Arithmetic::kFma);
    EXPECT_THAT(result.dot_refusal, HasSubstr("MatMul bf16"));
    EXPECT_THAT(backend->device().Description(), Not(HasSubstr("bf16")));
    EXPECT_THAT(Nonconforming(*backend, Arithmetic::kFma, check::DotCases()), IsEmpty());
  }
}

TEST_P(Bf16Dot, ReplayOfAGpuHasNone) {
  const CpuOptions options{
      .target = GetParam(), .arithmetic = Arithmetic::kHopper, .dot_model = IntelDot};
  EXPECT_FALSE(MakeCpuBackend(options).value()->device().HasBf16Dot());
}

TEST(Bf16DotChoice, TakesTheFewestRowsFromWhichItAlwaysClearlyWins) {
  const auto least = [](const std::vector<cpu::DotTiming>& timings) {
    return cpu::LeastRowsThatGain(timings);
  };
  EXPECT_EQ(least({{8, 2, 1}, {16, 2, 1}, {32, 2, 1}}), 8);
  EXPECT_EQ(least({{8, 1, 2}, {16, 2, 1}, {32, 2, 1}}), 16);
  EXPECT_EQ(least({{8, 2, 1}, {16, 1, 1}, {32, 2, 1}}), 32);
  EXPECT_EQ(least({{8, 2, 1}, {16, 2, 1}, {32, 1.05, 1}}), cpu::kNeverDot);
}

}  // namespace
}  // namespace lockstep
