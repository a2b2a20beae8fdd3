#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/interconnect.h"

namespace lockstep::cuda {

// Interconnect's methods of these names. `device` is the GPU's.
absl::Status CheckNccl(Gpu& gpu);
absl::StatusOr<std::string> NewNcclId(Gpu& gpu);
absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(Gpu& gpu, Device& device,
                                                    const NcclOptions& options);

}  // namespace lockstep::cuda
