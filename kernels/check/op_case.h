// A reproducible call of one op, and the three things that can be asked of it. The start-up
// self-check and the conformance suite are both lists of these.
#pragma once

#include <string>

#include "kernels/check/rig.h"

namespace lockstep::check {

// An fp64 result, and how far rounding may take a correct kernel from it.
struct Bounded {
  double value = 0;
  double bound = 0;
};

struct OpCase {
  std::string name;
  int rows = 0;
  // Calls the op on some of the rows, and collects the results.
  std::function<void(Rig&, RowRange)> run;
  // What ShapeLimits must accept.
  std::vector<int> widths;
  int head_dim = 0;
  // False where a row's results depend on the other rows by design.
  bool rows_are_independent = true;
  // For ops that may use tensor cores: the first output, in fp64.
  std::function<std::vector<Bounded>()> exact;
  // More that ShapeLimits must accept.
  int key_dim = 0;
  int value_dim = 0;
  int index_dim = 0;
  int state_dim = 0;
  // Takes the tensor cores to subnormals or to overflow, where no GPU has confirmed their model.
  bool beyond_records = false;
};

bool Accepts(const ShapeLimits& limits, const OpCase& op);

// Runs all the rows.
absl::StatusOr<Outputs> Run(Backend& backend, const OpCase& op);

// Every error starts with the case's name. Bits are compared, with all NaNs equal.
absl::Status CheckEqual(const OpCase& op, const Outputs& actual, const Outputs& expected);
// No rows, single rows and runs of rows, each alone, give their part of `whole`.
absl::Status CheckBatchInvariant(Backend& backend, const OpCase& op, const Outputs& whole);
absl::Status CheckWithinBound(const OpCase& op, const Outputs& actual);

inline const char* NameOf(DType dtype) { return dtype == DType::kBf16 ? "bf16" : "fp32"; }

// The relative error of one rounding to nearest.
inline double UnitRoundoff(DType dtype) { return dtype == DType::kBf16 ? 0x1p-8 : 0x1p-24; }

}  // namespace lockstep::check
