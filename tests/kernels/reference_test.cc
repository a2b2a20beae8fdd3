// The reference against fp64, against worked examples, and against its own past.

#include "kernels/reference/reference.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernels/check/self_check.h"
#include "tests/kernels/conformance_cases.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::FloatEq;

Matrix RowMatrix(std::vector<float>& values) {
  return Matrix::Dense(values.data(), DType::kF32, 1, static_cast<int>(values.size()));
}

class EachArithmetic : public testing::TestWithParam<Arithmetic> {
 protected:
  ReferenceBackend reference_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Reference, EachArithmetic,
                         testing::Values(Arithmetic::kFma, Arithmetic::kAmpere,
                                         Arithmetic::kHopper),
                         [](const auto& info) { return NameOf(info.param); });

TEST_P(EachArithmetic, GemmsAndAttentionLieWithinTheFp64Bound) {
  for (const auto& cases :
       {check::DenseGemmCases(), check::GroupedGemmCases(), check::AttentionCases(),
        check::DecodeAttentionCases(), check::LimitCases(), check::BlockGemmCases(),
        check::Fp8Cases(), check::Mxfp4Cases(), check::SparseAttentionCases(),
        check::WideSparseAttentionCases(), check::SelectCases(), check::WindowAttentionCases(),
        check::WideHeadCases(), check::BiasedExpertCases()}) {
    for (const check::OpCase& op : cases) {
      if (!op.exact) continue;
      EXPECT_EQ(check::CheckWithinBound(op, *check::Run(reference_, op)), absl::OkStatus());
    }
  }
}

TEST_P(EachArithmetic, SelfCheckTellsItFromTheOthers) {
  const absl::StatusOr<Arithmetic> found = SelfCheck(reference_);
  ASSERT_EQ(found.status(), absl::OkStatus());
  EXPECT_STREQ(NameOf(*found), NameOf(GetParam()));
}

// If this fails after a change to an op, raise kNumericsVersion and record the new hashes. A change
// to the cases needs the new hashes alone.
TEST_P(EachArithmetic, BitsAreThoseOfThisNumericsVersion) {
  static_assert(kNumericsVersion == 1);
  constexpr uint64_t kGolden[] = {0xe8e60a884ba0360e, 0x38b19e9eecc55824, 0x4be047ad04af8dcc};
  const uint64_t hash =
      check::HashOf(reference_, {check::ElementwiseCases(), check::NormCases(), check::RopeCases(),
                                 check::DenseGemmCases(), check::AttentionCases(),
                                 check::RoutingCases(), check::SamplingCases()});
  EXPECT_EQ(hash, kGolden[static_cast<int>(GetParam())]) << std::hex << hash;
}

// The same holds for this one.
TEST_P(EachArithmetic, BitsOfTheOpsOfSomeFamiliesAreThoseOfThisNumericsVersion) {
  constexpr uint64_t kGolden[] = {0xe3d3328f694b0be8, 0x9c4a9f766bc13445, 0xa40875ee06bbc282};
  const uint64_t hash = check::HashOf(
      reference_, {check::WeightlessNormCases(), check::RopeFormCases(), check::LimitCases(),
                   check::SqrtSoftplusCases(), check::Fp8Cases(), check::Mxfp4Cases(),
                   check::SparseAttentionCases(), check::SelectCases(), check::PoolCases(),
                   check::HyperConnectionCases()});
  EXPECT_EQ(hash, kGolden[static_cast<int>(GetParam())]) << std::hex << hash;
}

struct Routed {
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

Routed Route(std::vector<float> logits, RoutingRule rule, const std::vector<float>& bias = {}) {
  Routed routed{std::vector<int32_t>(rule.top_k), std::vector<float>(rule.top_k)};
  ReferenceOps(Arithmetic::kFma)
      .Route({RowMatrix(logits), bias.data(), rule, DType::kF32, routed.ids.data(),
              routed.weights.data()});
  return routed;
}

TEST(ReferenceRoute, GivesTiesToTheLowerExpert) {
  const Routed routed = Route({-0.0f, 1, 0, 1, 0}, {Scoring::kSoftmax, 3});
  EXPECT_THAT(routed.ids, ElementsAre(1, 3, 0));
  EXPECT_THAT(routed.weights[2], FloatEq(1 / (3 + 2 * std::exp(1.0f))));
}

TEST(ReferenceRoute, ChoosesWithTheBiasAndWeighsWithoutIt) {
  const Routed routed = Route({0, 0, 3}, {Scoring::kSigmoid, 1, false, 1, 1, 4}, {0, 1, 0});
  EXPECT_THAT(routed.ids, ElementsAre(1));
  EXPECT_THAT(routed.weights, ElementsAre(2));
}

TEST(ReferenceRoute, PassesOverTheBestExpertIfItsGroupIsDropped) {
  const Routed routed = Route({9, -9, 1, 2}, {Scoring::kSigmoid, 2, true, 2, 1}, {-5, -5, -5, -5});
  EXPECT_THAT(routed.ids, ElementsAre(3, 2));
}

// How many of 1,000 evenly spread random words, both extremes included, sample each token.
std::vector<int> SampleCounts(std::vector<float> probabilities, SamplingRow row) {
  for (float& p : probabilities) p = std::log(p);
  std::vector<int> counts(probabilities.size());
  for (uint64_t i = 0; i < 1000; ++i) {
    row.random = i == 0 ? 0 : i == 999 ? UINT64_MAX : UINT64_MAX / 2000 * (2 * i + 1);
    int32_t token = 0;
    ReferenceOps(Arithmetic::kFma).Sample({RowMatrix(probabilities), &row, &token});
    ++counts.at(token);
  }
  return counts;
}

TEST(ReferenceSample, SamplesInProportionFromTheKeptSet) {
  const std::vector<float> p = {0, 0.1f, 0.5f, 0.3f, 0.1f, 0};
  EXPECT_THAT(SampleCounts(p, {}), ElementsAre(0, 100, 500, 300, 100, 0));
  EXPECT_THAT(SampleCounts(p, {.temperature = 0}), ElementsAre(0, 0, 1000, 0, 0, 0));
  EXPECT_THAT(SampleCounts(p, {.temperature = 0.5f}), ElementsAre(0, 28, 694, 250, 28, 0));
  EXPECT_THAT(SampleCounts(p, {.top_k = 3}), ElementsAre(0, 111, 556, 333, 0, 0));
  EXPECT_THAT(SampleCounts(p, {.top_p = 0.7f}), ElementsAre(0, 0, 625, 375, 0, 0));
  EXPECT_THAT(SampleCounts(p, {.min_p = 0.5f}), ElementsAre(0, 0, 625, 375, 0, 0));
  // Top-p sees what top-k left: 0.5 of 0.8 is more than 0.6.
  EXPECT_THAT(SampleCounts(p, {.top_k = 2, .top_p = 0.6f}), ElementsAre(0, 0, 1000, 0, 0, 0));
}

TEST(ReferenceSample, GivesNoTokenForARowWithoutADistribution) {
  for (std::vector<float> logits :
       {std::vector{1.0f, NAN}, {1.0f, kInfinity}, {-kInfinity, -kInfinity}}) {
    const SamplingRow row;
    int32_t token = 0;
    ReferenceOps(Arithmetic::kFma).Sample({RowMatrix(logits), &row, &token});
    EXPECT_EQ(token, kNoToken);
  }
}

}  // namespace
}  // namespace lockstep
