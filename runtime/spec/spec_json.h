// A ModelSpec and its RoundingPlan as JSON, from which the trainer's layers take every constant.
#pragma once

#include <string>

#include "runtime/spec/model_spec.h"
#include "runtime/spec/rounding_plan.h"

namespace lockstep {

// An absent value and an infinite limit are null.
std::string SpecJson(const ModelSpec& spec, const RoundingPlan& rounding);

}  // namespace lockstep
