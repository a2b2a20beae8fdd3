#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/gpu.h"

namespace lockstep::cuda {

using Library = std::function<LibraryOffer(const LibraryShape&, const LibraryWorkspace&)>;

// Loads cuBLASLt for the current GPU, and returns Gpu::AskLibrary. `stream` is Gpu::Stream.
Library OpenCublasLt(const std::function<cudaStream_t()>& stream);

}  // namespace lockstep::cuda
