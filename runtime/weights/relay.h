// An update that only rank 0 can read. It passes each row on to the ranks that hold it.
#pragma once

#include "runtime/parallel/group.h"
#include "runtime/weights/load_plan.h"

namespace lockstep {

// On rank 0, in place of Load.
absl::Status LoadAndRelay(Group& group, const TensorSource& source, const LoadPlan& plan,
                          WeightStore& store);
// On the others.
absl::Status LoadRelayed(Group& group, WeightStore& store);

}  // namespace lockstep
