// What a rank would allocate, found by laying the model out on a backend that has no memory.
#pragma once

#include <optional>

#include "runtime/executor/memory_plan.h"
#include "runtime/weights/tensor_table.h"

namespace lockstep {

struct Deployment {
  std::optional<int> ranks;  // nothing: one process, which exchanges nothing
  bool gpu = false;          // It decides the limits that are not given.
};

// Of the rank with the most experts, in bytes.
struct Footprint {
  int64_t weights = 0;
  int64_t activations = 0;  // with RoPE's tables, a step's inputs and the exchange's buffers
  int64_t window_pool = 0;
  int64_t block = 0;  // of the main pool
  PoolSize pools;

  TensorTable table;  // whose pointers lead nowhere
  int experts = 0;    // of each layer
  int max_model_len = 0;
  int max_tokens = 0;  // in a step
};

// `packing` gives the sizes of packed weights, and the shapes that are accepted.
absl::StatusOr<Footprint> MeasureFootprint(const ModelConfig& config, const ModelOptions& options,
                                           const Deployment& deployment, const Backend& packing);

}  // namespace lockstep
