// The self-check against backends that are wrong in known ways.

#include "kernels/check/self_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "kernels/check/self_check_cases.h"
#include "tests/kernels/fake_backend.h"

namespace lockstep {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

std::vector<std::string> FailureOf(Backend& backend) {
  return absl::StrSplit(SelfCheck(backend).status().message(), '\n');
}

// Of the cases whose names start so, in the order in which they run.
std::vector<std::string> CaseNames(const std::string& prefix = "") {
  std::vector<std::string> names;
  for (const DType dtype : {DType::kBf16, DType::kF32}) {
    for (const check::OpCase& op : check::SelfCheckCases(dtype)) {
      if (op.name.starts_with(prefix)) names.push_back(op.name);
    }
  }
  return names;
}

// Picks its kernel by the number of rows, as a tuned library would.
struct ShapeDependent : FakeOps {
  void MatMul(const MatMulArgs& args) override {
    ReferenceOps(args.out.rows == 1 ? Arithmetic::kFma : Arithmetic::kHopper).MatMul(args);
  }
};

TEST(SelfCheck, StopsAGemmThatDependsOnTheBatch) {
  FakeBackend backend(ShapeDependent{});
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^MatMul .* depends on the batch")));
}

struct WrongScale : FakeOps {
  void Attention(const AttentionArgs& args) override {
    AttentionArgs wrong = args;
    wrong.scale *= 1.05f;
    ReferenceOps::Attention(wrong);
  }
};

TEST(SelfCheck, StopsInaccurateAttention) {
  FakeBackend backend(WrongScale{});
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^Attention bf16 .* in fp64")));
}

struct SkipsARounding : FakeOps {
  void RmsNorm(const RmsNormArgs& args) override {
    RmsNormArgs wrong = args;
    wrong.high_precision = true;
    ReferenceOps::RmsNorm(wrong);
  }
};

TEST(SelfCheck, StopsAnOpWithOtherRoundingPoints) {
  FakeBackend backend(SkipsARounding{});
  EXPECT_THAT(FailureOf(backend), Contains(StartsWith("RmsNorm ")));
}

struct Overruns : FakeOps {
  void Scale(const ScaleArgs& args) override {
    ReferenceOps::Scale(args);
    if (args.x.rows > 0) args.x.Set(0, args.x.cols, 0);
  }
};

TEST(SelfCheck, StopsAnOpThatWritesPastItsRow) {
  FakeBackend backend(Overruns{});
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^Scale .* wrote past the end of a row")));
}

struct ForgetsSinks : FakeOps {
  void SparseAttention(const SparseAttentionArgs& args) override {
    SparseAttentionArgs wrong = args;
    wrong.sinks = nullptr;
    ReferenceOps::SparseAttention(wrong);
  }
};

TEST(SelfCheck, StopsInaccurateSparseAttention) {
  FakeBackend backend(ForgetsSinks{});
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^SparseAttention bf16 .* in fp64")));
}

struct ForgetsAHead : FakeOps {
  void Select(const SelectArgs& args) override {
    SelectArgs wrong = args;
    --wrong.weights.cols;
    ReferenceOps::Select(wrong);
  }
};

TEST(SelfCheck, StopsAWrongChoiceOfEntries) {
  FakeBackend backend(ForgetsAHead{});
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^Select bf16 .* in fp64")));
}

struct NewGpu : FakeOps {
  void Attention(const AttentionArgs& args) override {
    ReferenceOps(Arithmetic::kAmpere).Attention(args);
  }
};

TEST(SelfCheck, AdmitsAnAccurateGpuThatMatchesNoModel) {
  FakeBackend backend(NewGpu{});
  const absl::StatusOr<SelfCheckResult> found = RunSelfCheck(backend);
  ASSERT_EQ(found.status(), absl::OkStatus());
  EXPECT_EQ(found->arithmetic, Arithmetic::kUnknown);
  EXPECT_THAT(found->ruled_out,
              testing::ElementsAre(
                  ContainsRegex("^Attention bf16 .* rules out hopper .* cases: Attention\\)$"),
                  ContainsRegex("^MatMul bf16 .* rules out ampere .* cases: MatMul, ")));
}

TEST(SelfCheck, StopsABackendThatLacksTheArithmeticItWasBuiltFor) {
  FakeBackend backend(NewGpu{});
  const std::vector<std::string> lines =
      absl::StrSplit(SelfCheck(backend, Arithmetic::kHopper).status().message(), '\n');
  EXPECT_THAT(lines.front(), ContainsRegex(" cases: Attention$"));
}

struct NewGpuThatOverruns : Overruns {
  void Attention(const AttentionArgs& args) override { NewGpu().Attention(args); }
};

TEST(SelfCheck, AFailureAlsoNamesTheCasesThatRuledOutEachModel) {
  FakeBackend backend(NewGpuThatOverruns{});
  const std::vector<std::string> lines = FailureOf(backend);
  EXPECT_THAT(lines, Contains(ContainsRegex("^Attention bf16 .* rules out hopper")));
  EXPECT_THAT(lines, Contains(ContainsRegex("^MatMul bf16 .* rules out ampere")));
  EXPECT_THAT(lines, Not(Contains(HasSubstr("have arithmetic"))));
}

struct GpuWithTwoFaults : Overruns {
  void Attention(const AttentionArgs& args) override { WrongScale().Attention(args); }
};

TEST(SelfCheck, ListsEveryFailingCaseAndSaysWhatToSend) {
  FakeBackend backend(GpuWithTwoFaults{});
  backend.fake_device().memory = DeviceMemory{};
  const std::vector<std::string> lines = FailureOf(backend);
  size_t failing = 0;
  for (const char* op : {"Scale ", "Attention "}) {
    for (const std::string& name : CaseNames(op)) {
      EXPECT_THAT(lines, Contains(StartsWith(name + ": ")).Times(1));
      ++failing;
    }
  }
  EXPECT_THAT(lines.front(), ContainsRegex(absl::StrFormat(
                                 "^self-check of a test device \\(Lockstep [0-9.]+, .* in %d of %d "
                                 "cases: Scale, Attention$",
                                 failing, CaseNames().size())));
  // Results that are plainly wrong are no evidence against a model.
  EXPECT_THAT(lines, Not(Contains(HasSubstr("rules out hopper"))));
  EXPECT_THAT(lines, Contains(HasSubstr("have arithmetic hopper")));
  EXPECT_THAT(lines.back(), ContainsRegex("send .* this whole message.*tests/gpu.sh --out DIR"));
}

struct WrongInLargeTiles : FakeOps {
  void MatMul(const MatMulArgs& args) override {
    ReferenceOps(device->large_tiles ? Arithmetic::kAmpere : Arithmetic::kHopper).MatMul(args);
  }
};

TEST(SelfCheck, SaysWhenTheLargeTilesAloneAreWrong) {
  FakeBackend backend(WrongInLargeTiles{});
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^MatMul bf16 .* with large tiles: ")));
}

struct FaultsInRope : Overruns {
  void Rope(const RopeArgs&) override { device->fault = absl::InternalError("an illegal address"); }
};

TEST(SelfCheck, NamesAStickyFaultOnceAndCountsTheCasesThatCouldNotRun) {
  FakeBackend backend(FaultsInRope{});
  const std::vector<std::string> lines = FailureOf(backend);
  const std::vector<std::string> names = CaseNames();
  const std::string rope = CaseNames("Rope ").front();
  EXPECT_THAT(lines, Contains(StartsWith(CaseNames("Scale ").front())));
  EXPECT_THAT(lines, Contains(rope + ": an illegal address"));
  EXPECT_THAT(lines, Contains(HasSubstr("an illegal address")).Times(1));
  EXPECT_THAT(lines, Contains(HasSubstr(absl::StrFormat(
                         "so %d of %d cases could not run",
                         names.end() - std::ranges::find(names, rope) - 1, names.size()))));
}

TEST(SelfCheck, BlamesNoCaseForAnEarlierFault) {
  FakeBackend backend(FaultsInRope{});
  backend.ops().Rope({});
  EXPECT_THAT(
      FailureOf(backend),
      testing::ElementsAre(
          HasSubstr("failed at once"), "Before the first case: an illegal address",
          HasSubstr(absl::StrFormat("so %1$d of %1$d cases could not run", CaseNames().size())),
          HasSubstr("this whole message")));
}

TEST(Rig, AnAllocationAfterAFaultIsAnError) {
  FakeBackend backend(FaultsInRope{});
  backend.ops().Rope({});
  const check::OpCase op = check::SelfCheckCases(DType::kBf16).front();
  EXPECT_EQ(check::Run(backend, op).status().message(), op.name + ": an illegal address");
}

TEST(SelfCheck, StopsWhenMemoryRunsOutAndAsksForNoReport) {
  FakeBackend backend(FakeOps{});
  backend.fake_device().allocations_left = 50;
  const absl::Status status = SelfCheck(backend).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  const std::vector<std::string> lines = absl::StrSplit(status.message(), '\n');
  EXPECT_THAT(lines, Contains(HasSubstr("cannot allocate")).Times(1));
  EXPECT_THAT(lines.back(), StartsWith("Free some"));
}

}  // namespace
}  // namespace lockstep
