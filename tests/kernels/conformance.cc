#include "tests/kernels/conformance.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/check/self_check.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/conformance_cases.h"

namespace lockstep {
namespace {

absl::Status CheckConforms(Backend& backend, Arithmetic arithmetic, const check::OpCase& op) {
  ReferenceBackend reference(arithmetic);
  LS_ASSIGN_OR_RETURN(const check::Outputs expected, check::Run(reference, op));
  LS_ASSIGN_OR_RETURN(const check::Outputs actual, check::Run(backend, op));
  const absl::Status equal = check::CheckEqual(op, actual, expected);
  const absl::Status invariant = check::CheckBatchInvariant(backend, op, actual);
  if (equal.ok() || invariant.ok()) return equal.ok() ? invariant : equal;
  return absl::InternalError(absl::StrCat(equal.message(), "; and ", invariant.message()));
}

}  // namespace

std::vector<std::string> Nonconforming(Backend& backend, Arithmetic arithmetic,
                                       const std::vector<check::OpCase>& cases) {
  const auto accepted = [&](const check::OpCase& op) {
    return check::Accepts(backend.device().Limits(), op);
  };
  std::vector<std::string> lines;
  for (auto op = cases.begin(); op != cases.end(); ++op) {
    if (!accepted(*op)) continue;
    const absl::Status status = CheckConforms(backend, arithmetic, *op);
    if (const absl::Status fault = backend.device().Synchronize(); !fault.ok()) {
      lines.push_back(absl::StrFormat("%s: %s; the device is unusable, so %d more could not run",
                                      op->name, fault.message(),
                                      std::count_if(op + 1, cases.end(), accepted)));
      break;
    }
    if (!status.ok()) lines.emplace_back(status.message());
  }
  return lines;
}

std::vector<check::OpCase> WithinRecords(std::vector<check::OpCase> cases) {
  std::erase_if(cases, [](const check::OpCase& op) { return op.beyond_records; });
  return cases;
}

std::vector<check::OpCase> BeyondRecords(std::vector<check::OpCase> cases) {
  std::erase_if(cases, [](const check::OpCase& op) { return !op.beyond_records; });
  return cases;
}

void Conformance::SetUp() {
  // A sticky CUDA error lasts as long as the process, and must not pass for a missing GPU.
  static std::set<std::string> present;
  const Subject& subject = GetParam();
  const std::optional<Arithmetic> assumed = conformance_flags.arithmetic;
  auto backend = subject.make();
  if (!backend.ok() && subject.optional && !assumed && !present.contains(subject.name)) {
    GTEST_SKIP() << backend.status().message();
  }
  ASSERT_TRUE(backend.ok()) << backend.status().message();
  present.insert(subject.name);
  backend_ = *std::move(backend);

  if (assumed || subject.arithmetic) {
    arithmetic_ = assumed ? *assumed : *subject.arithmetic;
    return;
  }
  constexpr const char* kWayOut =
      "\nTo run the tests all the same, add --arithmetic=hopper|ampere.";
  const absl::StatusOr<SelfCheckResult> checked = RunSelfCheck(*backend_);
  ASSERT_TRUE(checked.ok()) << checked.status().message() << kWayOut;
  arithmetic_ = checked->arithmetic;
  ASSERT_TRUE(arithmetic_ != Arithmetic::kUnknown)
      << "No reference has this device's arithmetic:\n"
      << absl::StrJoin(checked->ruled_out, "\n") << kWayOut;
}

void Conformance::ExpectConforms(const std::vector<check::OpCase>& cases) {
  if (!backend_->device().Fault().ok()) {
    ASSERT_TRUE(HasFailure()) << backend_->device().Fault().message();
    return;  // An earlier call has named the fault.
  }
  EXPECT_TRUE(std::ranges::any_of(cases, [&](const check::OpCase& op) {
    return check::Accepts(backend_->device().Limits(), op);
  }));
  for (const std::string& line : Nonconforming(*backend_, arithmetic_, cases)) {
    ADD_FAILURE() << line;
  }
}

TEST_P(Conformance, SelfCheckFindsTheArithmetic) {
  const absl::StatusOr<SelfCheckResult> found = RunSelfCheck(*backend_);
  ASSERT_TRUE(found.ok()) << found.status().message();
  EXPECT_STREQ(NameOf(found->arithmetic), NameOf(arithmetic_))
      << absl::StrJoin(found->ruled_out, "\n");
}

TEST_P(Conformance, RowwiseOpsEqualTheReference) { ExpectConforms(check::RowwiseSweep()); }
TEST_P(Conformance, CopiesEqualTheReference) { ExpectConforms(check::CopyCases()); }
TEST_P(Conformance, ElementwiseOpsEqualTheReference) { ExpectConforms(check::ElementwiseCases()); }
TEST_P(Conformance, NormsEqualTheReference) { ExpectConforms(check::NormCases()); }
TEST_P(Conformance, RopeEqualsTheReference) { ExpectConforms(check::RopeCases()); }
TEST_P(Conformance, DenseGemmsEqualTheReference) { ExpectConforms(check::DenseGemmCases()); }
TEST_P(Conformance, GroupedGemmsEqualTheReference) { ExpectConforms(check::GroupedGemmCases()); }
TEST_P(Conformance, AttentionEqualsTheReference) { ExpectConforms(check::AttentionCases()); }
TEST_P(Conformance, AttentionOverSharedKvBlocksEqualsTheReference) {
  ExpectConforms(check::DecodeAttentionCases());
  // A whole GPU would read so few keys for each sequence by itself.
  backend_->device().PreferLargeTiles(true);
  ExpectConforms(check::DecodeAttentionCases());
}
TEST_P(Conformance, AttentionWithOddGqaRatiosEqualsTheReference) {
  ExpectConforms(check::OddGqaRatioCases());
}
TEST_P(Conformance, AttentionWithWindowsAndSinksEqualsTheReference) {
  ExpectConforms(check::WindowAttentionCases());
}
TEST_P(Conformance, HeadsOf256EqualTheReference) { ExpectConforms(check::WideHeadCases()); }
TEST_P(Conformance, CausalConvEqualsTheReference) { ExpectConforms(check::CausalConvCases()); }
TEST_P(Conformance, DeltaRuleEqualsTheReference) { ExpectConforms(check::DeltaRuleCases()); }
TEST_P(Conformance, RecurrencesWithDraftsEqualTheReference) {
  ExpectConforms(check::RecurrenceWithDraftsCases());
}
TEST_P(Conformance, BiasedExpertsEqualTheReference) { ExpectConforms(check::BiasedExpertCases()); }
TEST_P(Conformance, AttentionWithTwentyMlaHeadsEqualsTheReference) {
  ExpectConforms(check::TwentyHeadMlaCases());
}
TEST_P(Conformance, RoutingEqualsTheReference) { ExpectConforms(check::RoutingCases()); }
TEST_P(Conformance, RoutingToARanksShareEqualsTheReference) { ExpectConforms(check::ShareCases()); }

TEST_P(Conformance, FusedOpsEqualThePlainOnes) { ExpectConforms(check::FusedCases()); }
TEST_P(Conformance, SamplingEqualsTheReference) { ExpectConforms(check::SamplingCases()); }
TEST_P(Conformance, KeptSetsAndTopLogProbsEqualTheReference) {
  ExpectConforms(check::DistributionCases());
}

TEST_P(Conformance, SkippingCopiesEqualTheReference) { ExpectConforms(check::SkippingCopyCases()); }
TEST_P(Conformance, WeightlessNormsEqualTheReference) {
  ExpectConforms(check::WeightlessNormCases());
}
TEST_P(Conformance, RopeFormsEqualTheReference) { ExpectConforms(check::RopeFormCases()); }
TEST_P(Conformance, LimitedSwiGluEqualsTheReference) { ExpectConforms(check::LimitCases()); }
TEST_P(Conformance, BlockDiagonalGemmsEqualTheReference) {
  ExpectConforms(check::BlockGemmCases());
}
TEST_P(Conformance, LongRouterLogitsEqualTheReference) {
  ExpectConforms(check::LongRouterLogitsCases());
}
TEST_P(Conformance, SqrtSoftplusRoutingEqualsTheReference) {
  ExpectConforms(check::SqrtSoftplusCases());
}
TEST_P(Conformance, Fp8GemmsEqualTheReference) { ExpectConforms(WithinRecords(check::Fp8Cases())); }
TEST_P(Conformance, Mxfp4GemmsEqualTheReference) {
  ExpectConforms(WithinRecords(check::Mxfp4Cases()));
}
TEST_P(Conformance, GemmsWithHugeAndNanScalesEqualTheReference) {
  ExpectConforms(check::HugeScaleCases());
}
TEST_P(Conformance, SparseAttentionEqualsTheReference) {
  ExpectConforms(check::SparseAttentionCases());
}
TEST_P(Conformance, WideSparseAttentionEqualsTheReference) {
  ExpectConforms(check::WideSparseAttentionCases());
}
TEST_P(Conformance, SelectEqualsTheReference) {
  ExpectConforms(WithinRecords(check::SelectCases()));
}
TEST_P(Conformance, PoolEqualsTheReference) { ExpectConforms(check::PoolCases()); }
TEST_P(Conformance, HyperConnectionsEqualTheReference) {
  ExpectConforms(check::HyperConnectionCases());
}

TEST_P(Conformance, SubnormalFp8WeightsEqualTheReference) {
  ExpectConforms(BeyondRecords(check::Fp8Cases()));
}
TEST_P(Conformance, SubnormalMxfp4WeightsEqualTheReference) {
  ExpectConforms(BeyondRecords(check::Mxfp4Cases()));
}
TEST_P(Conformance, SubnormalAndOverflowingSelectScoresEqualTheReference) {
  ExpectConforms(BeyondRecords(check::SelectCases()));
}

}  // namespace lockstep
