#pragma once

#include <memory>

#include "base/mutex.h"
#include "capi/lockstep.h"
#include "kernels/backend.h"

struct lockstep_device {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<lockstep::Backend> backend ABSL_PT_GUARDED_BY(mutex);
  lockstep::ShapeLimits limits;
  lockstep::Arithmetic arithmetic;
  lockstep::Mutex mutex;
};

namespace lockstep::capi {

// What a C function returns for the outcome of `work`. No exception leaves it.
int Guard(const std::function<absl::Status()>& work);

}  // namespace lockstep::capi
