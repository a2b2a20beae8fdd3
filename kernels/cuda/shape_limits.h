#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// They are the same on every GPU.
inline ShapeLimits AcceptedShapes() {
  ShapeLimits limits{.width_multiple = kWidthMultiple,
                     .max_key_dim = kMaxKeyDim,
                     .max_value_dim = kMaxValueDim,
                     .max_index_dim = kMaxIndexDim,
                     .max_state_dim = kMaxStateDim};
  for (int dim = kWidthMultiple; dim <= kMaxHeadDim; dim += kWidthMultiple) {
    limits.head_dims.push_back(dim);
  }
  return limits;
}

}  // namespace lockstep::cuda
