// Tells the device which GEMMs a model runs, so that it can choose their kernels.
#pragma once

#include <map>

#include "kernels/device.h"
#include "runtime/cache/cache_spec.h"
#include "runtime/executor/model_options.h"
#include "runtime/parallel/group.h"

namespace lockstep {

// It needs the weights' places, but not yet their values. Every rank calls it. It refuses a choice
// of
// --kernel-choices that fits no rank's GEMMs, whose shapes differ where the shares are uneven.
absl::StatusOr<TuningRequest> MakeTuningRequest(const std::map<GemmShape, ModelGemms>& gemms,
                                                const SchedulingLimits& limits,
                                                const ModelOptions& options, Group& group);

// Once the weights are loaded. Logs what was chosen.
absl::Status TuneKernels(Device& device, Group& group, TuningRequest request);

}  // namespace lockstep
