#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/device.h"

namespace lockstep::cuda {

struct OverlapTrial {
  bool same_bits = false;
  double plain_seconds = 0;
  double overlapped_seconds = 0;
};

// Only hardware can show that kernels which start early really wait for their input. So this runs
// the MoE layers of a decode step with plain launches, and then as a graph with programmatic
// dependent launch, several times over. `stream` is the device's, and is left without overlap.
absl::StatusOr<OverlapTrial> TryOverlap(Device& device, Stream& stream);

}  // namespace lockstep::cuda
