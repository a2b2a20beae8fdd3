// Stands in for the backend in a build without nvcc.

#include <unistd.h>

#include "kernels/cuda/cuda_backend.h"

namespace lockstep {
namespace {

absl::Status NoBackend() {
  return absl::FailedPreconditionError(
      "this build has no CUDA backend: install the CUDA toolkit, 12.4 or later, and build again "
      "with -DLOCKSTEP_CUDA=ON, or for pip with LOCKSTEP_CUDA=ON in the environment");
}

}  // namespace

// A wheel or an image may have been built on a machine without the GPU that this one has.
absl::Status FindGpu() {
  return access("/dev/nvidiactl", F_OK) == 0 ? absl::OkStatus() : NoBackend();
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int /*device*/,
                                                         std::optional<void*> /*stream*/) {
  return NoBackend();
}

}  // namespace lockstep
