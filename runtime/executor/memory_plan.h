// The limits that options leave open, and how the memory that is left goes to the KV cache.
#pragma once

#include <optional>

#include "kernels/device.h"
#include "runtime/executor/model_info.h"
#include "runtime/executor/model_options.h"

namespace lockstep {

// Sets `max_model_len` and `scheduling`, but for the cache's size.
void PlanLimits(const ModelOptions& options, bool gpu, ModelInfo& model);

// The model's scheduling limits with that size, and perhaps with fewer sequences. Call it once
// everything else has been allocated. It refuses a cache that is too small for the options.
// `memory` is nothing on a CPU.
absl::StatusOr<SchedulingLimits> PlanCache(const ModelInfo& model, const ModelOptions& options,
                                           std::optional<DeviceMemory> memory,
                                           int64_t weight_bytes);

}  // namespace lockstep
