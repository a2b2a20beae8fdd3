#pragma once

#include "kernels/backend.h"
#include "runtime/executor/model_files.h"
#include "runtime/parallel/group.h"

namespace lockstep {

// Every rank calls it before the first collective. It fails on all, and names the difference,
// unless they have one build, one known arithmetic, the same numerics and the same settings.
absl::Status CompareRanks(Group& group, const ModelOptions& options, const ModelFiles& files,
                          const Backend& backend, Arithmetic arithmetic);

}  // namespace lockstep
