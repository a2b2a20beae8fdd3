// Tells the backend which GEMMs a model runs, so that it can choose their kernels.
#pragma once

#include "kernels/tuning.h"
#include "runtime/executor/model.h"

namespace lockstep {

// It needs the weights' places and the model's limits, but not yet the weights' values. Refuses
// --kernel-choices that do not fit the model.
absl::StatusOr<TuningRequest> MakeTuningRequest(const Model& model, const ModelOptions& options);

// Once the weights are loaded. Logs what was chosen.
absl::Status TuneKernels(Model& model, TuningRequest request);

}  // namespace lockstep
