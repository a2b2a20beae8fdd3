// The function that a model computes, as JSON that two sides can compare.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "runtime/spec/model_spec.h"
#include "runtime/spec/rounding_plan.h"

namespace lockstep {

// Every resolved value that decides a result's bits, other than the weights and the arithmetic.
// Values that change no result for this model are left out, as are limits, the storage format,
// tensor names, MTP layers and the parallel layout.
//
// The text is canonical, and numerics_fingerprint is its hash, so a released model's must not
// change. Keys are those of config.json or of the flags where there is one, and a value comes
// before those that follow from it. A float has the fewest digits that give its bits back.
std::string DescribeNumerics(const ModelSpec& spec, const RoundingPlan& rounding);

struct NumericsSide {
  std::string_view json;   // from DescribeNumerics, perhaps that of another release
  std::string_view place;  // for the message, such as "in the trainer"
};

// Fails with the first field that differs, and both of its values.
absl::Status CompareNumerics(NumericsSide first, NumericsSide second);

}  // namespace lockstep
