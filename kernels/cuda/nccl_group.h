#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/gpu.h"

namespace lockstep::cuda {

// Backend::NewNcclId and Backend::JoinNccl. `backend` is the device's.
absl::StatusOr<std::string> NewNcclId(Gpu& gpu);
absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(Gpu& gpu, Backend& backend,
                                                    const NcclOptions& options);

}  // namespace lockstep::cuda
