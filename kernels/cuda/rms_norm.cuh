// The arithmetic of RMSNorm, for the kernels that hold one.
#pragma once

#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {

struct AddSquare {
  __device__ __forceinline__ float operator()(float x, float sum) const { return fmaf(x, x, sum); }
};

__device__ __forceinline__ float InverseRms(float squares, int width, float epsilon) {
  return 1.0f / sqrtf(squares / static_cast<float>(width) + epsilon);
}

// Not yet rounded, but for x / rms, which takes `inner`.
__device__ __forceinline__ Quad Normalized(const Quad& x, const Quad& weight, float inverse,
                                           DType inner) {
  return weight * Rounded(inner, x * inverse);
}

}  // namespace lockstep::cuda
