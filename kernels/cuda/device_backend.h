#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace lockstep::cuda {

// The backend on a card that is already open, real or emulated.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::unique_ptr<Device> device);

}  // namespace lockstep::cuda
