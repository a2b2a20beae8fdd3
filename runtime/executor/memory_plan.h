// How the memory that the weights and activations leave is divided between the KV caches.
#pragma once

#include "runtime/executor/model.h"

namespace lockstep {

struct PoolSize {
  int blocks = 0;
  int cached_windows = 0;
};

// Call it once everything else has been allocated. It refuses a pool too small for the options.
absl::StatusOr<PoolSize> SizePools(const Model& model, const ModelOptions& options);

}  // namespace lockstep
