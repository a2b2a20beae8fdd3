// Stands in for the backend in a build without nvcc.

#include "kernels/cuda/cuda_backend.h"

namespace lockstep {

absl::Status FindGpu() {
  return absl::FailedPreconditionError(
      "this build has no CUDA backend: install the CUDA toolkit, 12.4 or later, and configure "
      "with -DLOCKSTEP_CUDA=ON (and -DCMAKE_CUDA_COMPILER=/path/to/nvcc if it is not on PATH)");
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int /*device*/,
                                                         std::optional<void*> /*stream*/) {
  return FindGpu();
}

}  // namespace lockstep
