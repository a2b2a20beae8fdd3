// What tells a served model's function from another's.
#pragma once

#include <string>

#include "runtime/spec/model_spec.h"
#include "runtime/spec/rounding_plan.h"

namespace lockstep {

// The hash of DescribeNumerics' text, in 32 hexadecimal digits.
std::string NumericsFingerprint(const ModelSpec& spec, const RoundingPlan& rounding);

}  // namespace lockstep
