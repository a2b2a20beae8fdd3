// The CUDA backend. Its bf16 GEMMs have the arithmetic of the GPU's tensor cores.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace lockstep {

// OK if the process can see a GPU, even one that it cannot use. Otherwise it says why there is
// none. It opens no device.
absl::Status FindGpu();

// Opens the GPU with this CUDA ordinal. The error names the cause: a build without CUDA, no
// driver, no such GPU, or a compute capability under 8.0. Given a cudaStream_t, which
// may be the null one, it queues its work there and not on a stream of its own.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device = 0,
                                                         std::optional<void*> stream = {});

}  // namespace lockstep
