// The one conformance suite. A test program links lockstep_conformance and names its backends:
//
//   INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, testing::ValuesIn(subjects), SubjectName);
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/check/cases.h"

namespace lockstep {

struct Subject {
  std::string name;  // letters, digits and underscores
  std::function<absl::StatusOr<std::unique_ptr<Backend>>()> make;
  // Nothing: whichever the self-check finds.
  std::optional<Arithmetic> arithmetic;
  // True: the tests are skipped if `make` has never worked, and no arithmetic is assumed.
  bool optional = false;
};

// What a program's command line may set, before its tests run.
struct ConformanceFlags {
  std::optional<Arithmetic> arithmetic;  // of every subject, in place of the self-check's
  std::string records;                   // the file for the tensor-core probe's results, if any
};

inline ConformanceFlags conformance_flags;

// A line for each case that the backend's limits accept and that does not give the reference's
// bits in every batch. A device fault ends the run, and its line counts the cases that were left.
std::vector<std::string> Nonconforming(Backend& backend, Arithmetic arithmetic,
                                       const std::vector<check::OpCase>& cases);

// The cases that are not, and that are, OpCase::beyond_records. A correct kernel may fail the
// latter on a real GPU, so only tests with "Subnormal" in their names run them.
std::vector<check::OpCase> WithinRecords(std::vector<check::OpCase> cases);
std::vector<check::OpCase> BeyondRecords(std::vector<check::OpCase> cases);

inline std::string SubjectName(const testing::TestParamInfo<Subject>& info) {
  return info.param.name;
}

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

class Conformance : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override;

  // The backend's limits accept some of the cases, and none is Nonconforming.
  void ExpectConforms(const std::vector<check::OpCase>& cases);

  std::unique_ptr<Backend> backend_;
  Arithmetic arithmetic_ = Arithmetic::kUnknown;
};

}  // namespace lockstep
