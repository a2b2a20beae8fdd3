#pragma once

#include "runtime/executor/worker.h"

namespace lockstep {

// The life of a rank other than 0. It has no requests and no scheduler: it does as it is told,
// until it is told to stop or something fails.
absl::Status Follow(Worker& worker);

}  // namespace lockstep
