// Refuses weights that would be served as NaN or infinity. An error names the tensor as it was
// given, and the first such element.
#pragma once

#include <span>

#include "runtime/weights/load_plan.h"

namespace lockstep {

// `scales` are the values of `range`, which lies in one of `tensors`.
absl::Status CheckFiniteScales(const TensorMap& tensors, const LoadPlan::Range& range,
                               std::span<const float> scales);

// `bytes` are whole rows of the read's values, from `offset` on. `scales` are all of the slot's,
// and finite.
absl::Status CheckFiniteValues(const LoadPlan::Read& read, const Slot& slot,
                               std::span<const float> scales, int64_t offset,
                               std::span<const std::byte> bytes);

}  // namespace lockstep
