#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/gpu.h"

namespace lockstep::cuda {

// The backend on a GPU that is already open, real or emulated.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::unique_ptr<Gpu> gpu);

}  // namespace lockstep::cuda
