#include "kernels/check/self_check.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/check/dot_cases.h"
#include "kernels/check/self_check_cases.h"
#include "kernels/reference/reference.h"

namespace lockstep {
namespace check {
namespace {

// The ops of some cases, each once, for a message.
class OpNames {
 public:
  // A case's name is its op's, and then a type or a size.
  void Add(const OpCase& op) {
    const std::string name =
        op.name.substr(0, op.name.rfind(' ', op.name.find_first_of("0123456789")));
    if (std::ranges::count(names_, name) == 0) names_.push_back(name);
  }
  std::string Joined() const { return absl::StrJoin(names_, ", "); }

 private:
  std::vector<std::string> names_;
};

absl::Status CheckAgainst(Arithmetic arithmetic, const OpCase& op, const Outputs& actual) {
  ReferenceBackend reference(arithmetic);
  LS_ASSIGN_OR_RETURN(const Outputs expected, Run(reference, op));
  return CheckEqual(op, actual, expected);
}

// A large GPU gives these small cases a decode's tiles. A prefill's must agree with them.
absl::Status CheckLargeTiles(Backend& backend, OpCase op, const Outputs& expected) {
  op.name += " with large tiles";
  backend.device().PreferLargeTiles(true);
  const absl::StatusOr<Outputs> actual = Run(backend, op);
  backend.device().PreferLargeTiles(false);
  return actual.ok() ? CheckEqual(op, *actual, expected) : actual.status();
}

absl::Status CheckDotCases(Backend& backend) {
  for (const OpCase& op : DotCases()) {
    LS_ASSIGN_OR_RETURN(const Outputs actual, Run(backend, op));
    LS_RETURN_IF_ERROR(CheckAgainst(Arithmetic::kFma, op, actual));
  }
  return absl::OkStatus();
}

// Returns why the instruction is refused, or OK.
absl::Status AdmitBf16Dot(Backend& backend) {
  if (!backend.device().HasBf16Dot()) return absl::OkStatus();
  backend.device().UseBf16Dot(DotUse::kAlways);
  absl::Status status = CheckDotCases(backend);
  backend.device().UseBf16Dot(status.ok() ? DotUse::kWhereFaster : DotUse::kNever);
  return status;
}

// The results that tensor cores took part in, which tell one arithmetic from another.
class ArithmeticEvidence {
 public:
  void Add(const OpCase& op, Outputs outputs) { results_.push_back({op, std::move(outputs)}); }

  Arithmetic Find() const {
    for (const Arithmetic model : {Arithmetic::kFma, Arithmetic::kHopper, Arithmetic::kAmpere}) {
      const auto agrees = [&](const Result& r) {
        return CheckAgainst(model, r.op, r.outputs).ok();
      };
      if (!results_.empty() && std::ranges::all_of(results_, agrees)) return model;
    }
    return Arithmetic::kUnknown;
  }

  // A line for each tensor-core model that some result contradicts.
  std::vector<std::string> RuledOut() const {
    std::vector<std::string> lines;
    for (const Arithmetic model : {Arithmetic::kHopper, Arithmetic::kAmpere}) {
      absl::Status first;
      OpNames ops;
      int count = 0;
      for (const auto& [op, outputs] : results_) {
        const absl::Status status = CheckAgainst(model, op, outputs);
        if (status.ok()) continue;
        first.Update(status);
        ops.Add(op);
        ++count;
      }
      if (count == 0) continue;
      lines.push_back(absl::StrFormat(
          "%s, which rules out %s (it differs in %d of %d accurate tensor-core cases: %s)",
          first.message(), NameOf(model), count, results_.size(), ops.Joined()));
    }
    return lines;
  }

 private:
  struct Result {
    OpCase op;
    Outputs outputs;
  };

  std::vector<Result> results_;
};

// One run of all the cases.
class SelfCheckRun {
 public:
  SelfCheckRun(Backend& backend, std::optional<Arithmetic> required)
      : backend_(backend), required_(required), stop_(backend.device().Synchronize()) {
    if (!stop_.ok()) failures_.push_back(absl::StrCat("Before the first case: ", stop_.message()));
    for (const DType dtype : {DType::kBf16, DType::kF32}) {
      for (const OpCase& op : SelfCheckCases(dtype)) Try(op, dtype);
    }
  }

  absl::StatusOr<SelfCheckResult> Result() const {
    SelfCheckResult result{.arithmetic = evidence_.Find()};
    if (!failures_.empty()) return Failure(result.arithmetic);
    if (required_) result.arithmetic = *required_;
    if (result.arithmetic == Arithmetic::kUnknown) result.ruled_out = evidence_.RuledOut();
    return result;
  }

 private:
  void Try(const OpCase& op, DType dtype) {
    ++cases_;
    if (!stop_.ok()) return;
    ++tried_;
    absl::Status status = Check(op, dtype);
    // A fault may show as late as when the case's memory is freed.
    stop_ = backend_.device().Synchronize();
    if (!stop_.ok()) status = WithContext(stop_, op.name);
    if (absl::IsResourceExhausted(status)) stop_ = status;
    if (status.ok()) return;
    failures_.emplace_back(status.message());
    failed_ops_.Add(op);
  }

  absl::Status Check(const OpCase& op, DType dtype) {
    LS_ASSIGN_OR_RETURN(const Outputs actual, Run(backend_, op));
    if (dtype == DType::kF32 || !op.exact) {
      LS_RETURN_IF_ERROR(CheckAgainst(Arithmetic::kFma, op, actual));
    } else if (required_) {
      LS_RETURN_IF_ERROR(CheckAgainst(*required_, op, actual));
    } else {
      // A result outside the bound would rule out every model, and so says nothing about any.
      LS_RETURN_IF_ERROR(CheckWithinBound(op, actual));
      evidence_.Add(op, actual);
    }
    LS_RETURN_IF_ERROR(CheckBatchInvariant(backend_, op, actual));
    return CheckLargeTiles(backend_, op, actual);
  }

  absl::Status Failure(Arithmetic arithmetic) const {
    const bool short_of_memory = absl::IsResourceExhausted(stop_);
    std::vector<std::string> lines = {
        absl::StrFormat("self-check of %s (Lockstep %s, numerics_version %d) failed %s",
                        backend_.device().Description(), LOCKSTEP_VERSION, kNumericsVersion,
                        tried_ == 0 ? "at once"
                                    : absl::StrFormat("in %d of %d cases: %s", failures_.size(),
                                                      cases_, failed_ops_.Joined()))};
    lines.insert(lines.end(), failures_.begin(), failures_.end());
    if (!stop_.ok()) {
      lines.push_back(absl::StrFormat(
          "%s, so %d of %d cases could not run.",
          short_of_memory ? "The device has no memory left" : "That fault left the device unusable",
          cases_ - tried_, cases_));
    }
    // A CPU has no tensor cores to rule out.
    if (arithmetic != Arithmetic::kFma) {
      for (std::string& line : evidence_.RuledOut()) lines.push_back(std::move(line));
    }
    if (arithmetic != Arithmetic::kUnknown) {
      lines.push_back(
          absl::StrFormat("The accurate bf16 results have arithmetic %s.", NameOf(arithmetic)));
    }
    if (short_of_memory && failures_.size() == 1) {
      lines.emplace_back("Free some of the device's memory, and try again.");
      return absl::ResourceExhaustedError(absl::StrJoin(lines, "\n"));
    }
    lines.push_back(
        absl::StrCat("Please send Lockstep's developers this whole message",
                     backend_.device().Memory()
                         ? ", and the folder that `tests/gpu.sh --out DIR` leaves on this machine."
                         : "."));
    return absl::InternalError(absl::StrJoin(lines, "\n"));
  }

  Backend& backend_;
  std::optional<Arithmetic> required_;
  absl::Status stop_;  // why no further case can run
  int cases_ = 0;
  int tried_ = 0;
  std::vector<std::string> failures_;
  OpNames failed_ops_;
  ArithmeticEvidence evidence_;
};

}  // namespace
}  // namespace check

absl::StatusOr<SelfCheckResult> RunSelfCheck(Backend& backend, std::optional<Arithmetic> required) {
  backend.device().UseBf16Dot(DotUse::kNever);
  LS_ASSIGN_OR_RETURN(SelfCheckResult result, check::SelfCheckRun(backend, required).Result());
  result.dot_refusal = std::string(check::AdmitBf16Dot(backend).message());
  return result;
}

absl::StatusOr<Arithmetic> SelfCheck(Backend& backend, std::optional<Arithmetic> required) {
  LS_ASSIGN_OR_RETURN(const SelfCheckResult result, RunSelfCheck(backend, required));
  return result.arithmetic;
}

}  // namespace lockstep
