// The self-check against backends that are wrong in known ways.

#include "kernels/check/self_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "kernels/check/self_check_cases.h"
#include "kernels/reference/reference.h"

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
struct ShapeDependent : ReferenceBackend {
  ShapeDependent() : ReferenceBackend(Arithmetic::kHopper) {}
  void MatMul(const MatMulArgs& args) override {
    ReferenceBackend(args.out.rows == 1 ? Arithmetic::kFma : Arithmetic::kHopper).MatMul(args);
  }
};

TEST(SelfCheck, StopsAGemmThatDependsOnTheBatch) {
  ShapeDependent backend;
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^MatMul .* depends on the batch")));
}

struct WrongScale : ReferenceBackend {
  WrongScale() : ReferenceBackend(Arithmetic::kHopper) {}
  void Attention(const AttentionArgs& args) override {
    AttentionArgs wrong = args;
    wrong.scale *= 1.05f;
    ReferenceBackend::Attention(wrong);
  }
};

TEST(SelfCheck, StopsInaccurateAttention) {
  WrongScale backend;
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^Attention bf16 .* in fp64")));
}

struct SkipsARounding : ReferenceBackend {
  SkipsARounding() : ReferenceBackend(Arithmetic::kHopper) {}
  void RmsNorm(const RmsNormArgs& args) override {
    RmsNormArgs wrong = args;
    wrong.high_precision = true;
    ReferenceBackend::RmsNorm(wrong);
  }
};

TEST(SelfCheck, StopsAnOpWithOtherRoundingPoints) {
  SkipsARounding backend;
  EXPECT_THAT(FailureOf(backend), Contains(StartsWith("RmsNorm ")));
}

struct Overruns : ReferenceBackend {
  Overruns() : ReferenceBackend(Arithmetic::kHopper) {}
  void Scale(const ScaleArgs& args) override {
    ReferenceBackend::Scale(args);
    if (args.x.rows > 0) args.x.Set(0, args.x.cols, 0);
  }
};

TEST(SelfCheck, StopsAnOpThatWritesPastItsRow) {
  Overruns backend;
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^Scale .* wrote past the end of a row")));
}

struct ForgetsSinks : ReferenceBackend {
  ForgetsSinks() : ReferenceBackend(Arithmetic::kHopper) {}
  void SparseAttention(const SparseAttentionArgs& args) override {
    SparseAttentionArgs wrong = args;
    wrong.sinks = nullptr;
    ReferenceBackend::SparseAttention(wrong);
  }
};

TEST(SelfCheck, StopsInaccurateSparseAttention) {
  ForgetsSinks backend;
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^SparseAttention bf16 .* in fp64")));
}

struct ForgetsAHead : ReferenceBackend {
  ForgetsAHead() : ReferenceBackend(Arithmetic::kHopper) {}
  void Select(const SelectArgs& args) override {
    SelectArgs wrong = args;
    --wrong.weights.cols;
    ReferenceBackend::Select(wrong);
  }
};

TEST(SelfCheck, StopsAWrongChoiceOfEntries) {
  ForgetsAHead backend;
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^Select bf16 .* in fp64")));
}

struct NewGpu : ReferenceBackend {
  NewGpu() : ReferenceBackend(Arithmetic::kHopper) {}
  void Attention(const AttentionArgs& args) override {
    ReferenceBackend(Arithmetic::kAmpere).Attention(args);
  }
};

TEST(SelfCheck, AdmitsAnAccurateGpuThatMatchesNoModel) {
  NewGpu backend;
  const absl::StatusOr<SelfCheckResult> found = RunSelfCheck(backend);
  ASSERT_EQ(found.status(), absl::OkStatus());
  EXPECT_EQ(found->arithmetic, Arithmetic::kUnknown);
  EXPECT_THAT(found->ruled_out,
              testing::ElementsAre(
                  ContainsRegex("^Attention bf16 .* rules out hopper .* cases: Attention\\)$"),
                  ContainsRegex("^MatMul bf16 .* rules out ampere .* cases: MatMul, ")));
}

struct NewGpuThatOverruns : Overruns {
  void Attention(const AttentionArgs& args) override { NewGpu().Attention(args); }
};

TEST(SelfCheck, AFailureAlsoNamesTheCasesThatRuledOutEachModel) {
  NewGpuThatOverruns backend;
  const std::vector<std::string> lines = FailureOf(backend);
  EXPECT_THAT(lines, Contains(ContainsRegex("^Attention bf16 .* rules out hopper")));
  EXPECT_THAT(lines, Contains(ContainsRegex("^MatMul bf16 .* rules out ampere")));
  EXPECT_THAT(lines, Not(Contains(HasSubstr("have arithmetic"))));
}

struct GpuWithTwoFaults : Overruns {
  std::string Description() const override { return "a test GPU"; }
  std::optional<DeviceMemory> Memory() const override { return DeviceMemory{}; }
  void Attention(const AttentionArgs& args) override { WrongScale().Attention(args); }
};

TEST(SelfCheck, ListsEveryFailingCaseAndSaysWhatToSend) {
  GpuWithTwoFaults backend;
  const std::vector<std::string> lines = FailureOf(backend);
  size_t failing = 0;
  for (const char* op : {"Scale ", "Attention "}) {
    for (const std::string& name : CaseNames(op)) {
      EXPECT_THAT(lines, Contains(StartsWith(name + ": ")).Times(1));
      ++failing;
    }
  }
  EXPECT_THAT(lines.front(), ContainsRegex(absl::StrFormat(
                                 "^self-check of a test GPU \\(Lockstep [0-9.]+, .* in %d of %d "
                                 "cases: Scale, Attention$",
                                 failing, CaseNames().size())));
  // Results that are plainly wrong are no evidence against a model.
  EXPECT_THAT(lines, Not(Contains(HasSubstr("rules out hopper"))));
  EXPECT_THAT(lines, Contains(HasSubstr("have arithmetic hopper")));
  EXPECT_THAT(lines.back(), ContainsRegex("send .* this whole message.*tests/gpu.sh --out DIR"));
}

struct WrongInLargeTiles : ReferenceBackend {
  WrongInLargeTiles() : ReferenceBackend(Arithmetic::kHopper) {}
  void PreferLargeTiles(bool prefer) override { large = prefer; }
  void MatMul(const MatMulArgs& args) override {
    ReferenceBackend(large ? Arithmetic::kAmpere : Arithmetic::kHopper).MatMul(args);
  }
  bool large = false;
};

TEST(SelfCheck, SaysWhenTheLargeTilesAloneAreWrong) {
  WrongInLargeTiles backend;
  EXPECT_THAT(FailureOf(backend), Contains(ContainsRegex("^MatMul bf16 .* with large tiles: ")));
}

// As after a sticky CUDA error, every later allocation and wait fails.
struct FaultsInRope : Overruns {
  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    if (!fault.ok()) return fault;
    return Overruns::Allocate(bytes);
  }
  absl::Status Synchronize() override { return fault; }
  absl::Status Fault() const override { return fault; }
  void Rope(const RopeArgs&) override { fault = absl::InternalError("an illegal address"); }
  absl::Status fault;
};

TEST(SelfCheck, NamesAStickyFaultOnceAndCountsTheCasesThatCouldNotRun) {
  FaultsInRope backend;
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
  FaultsInRope backend;
  backend.Rope({});
  EXPECT_THAT(
      FailureOf(backend),
      testing::ElementsAre(
          HasSubstr("failed at once"), "Before the first case: an illegal address",
          HasSubstr(absl::StrFormat("so %1$d of %1$d cases could not run", CaseNames().size())),
          HasSubstr("this whole message")));
}

TEST(Rig, AnAllocationAfterAFaultIsAnError) {
  FaultsInRope backend;
  backend.Rope({});
  const check::OpCase op = check::SelfCheckCases(DType::kBf16).front();
  EXPECT_EQ(check::Run(backend, op).status().message(), op.name + ": an illegal address");
}

struct RunsOutOfMemory : ReferenceBackend {
  RunsOutOfMemory() : ReferenceBackend(Arithmetic::kHopper) {}
  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    if (--allocations < 0) return absl::ResourceExhaustedError("cannot allocate");
    return ReferenceBackend::Allocate(bytes);
  }
  int allocations = 50;
};

TEST(SelfCheck, StopsWhenMemoryRunsOutAndAsksForNoReport) {
  RunsOutOfMemory backend;
  const absl::Status status = SelfCheck(backend).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  const std::vector<std::string> lines = absl::StrSplit(status.message(), '\n');
  EXPECT_THAT(lines, Contains(HasSubstr("cannot allocate")).Times(1));
  EXPECT_THAT(lines.back(), StartsWith("Free some"));
}

}  // namespace
}  // namespace lockstep
