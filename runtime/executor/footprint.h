// What a rank would allocate, found by laying the model out on a device that has no memory.
#pragma once

#include <optional>

#include "kernels/backend.h"
#include "runtime/cache/cache_spec.h"
#include "runtime/executor/model_options.h"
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
  int64_t block = 0;        // of the full-attention group
  int64_t bounded = 0;      // all of the other cache groups
  int64_t state = 0;        // one sequence's or one snapshot's, in a recurrent group
  SchedulingLimits limits;
  int max_model_len = 0;
  TensorTable table;  // whose pointers lead nowhere
  int experts = 0;    // of each layer
};

// `backend` gives the sizes of packed weights and the shapes that are accepted, and runs nothing.
absl::StatusOr<Footprint> MeasureFootprint(const ModelSpec& spec, const ModelOptions& options,
                                           const Deployment& deployment, Backend& backend);

}  // namespace lockstep
