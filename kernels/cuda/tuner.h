// The start-up tuner. It times the kernels that could compute each of a model's GEMMs, and takes
// another than the default only if it is faster and gives the same bits at that very size.
#pragma once

#include <string>
#include <vector>

#include "kernels/cuda/gemms.h"
#include "kernels/device.h"

namespace lockstep::cuda {

struct Tuned {
  GemmChoices gemms;
  std::vector<std::string> log;
};

// `stream` is the device's, and is left with overlap if that was admitted. Fails if the device
// does, or if two of our own tiles disagree.
absl::StatusOr<Tuned> Tune(Device& device, Stream& stream, const TuningRequest& request);

}  // namespace lockstep::cuda
