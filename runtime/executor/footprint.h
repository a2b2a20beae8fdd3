// What a rank would allocate, found by laying the model out on a device that has no memory.
#pragma once

#include <optional>

#include "kernels/backend.h"
#include "runtime/cache/cache_spec.h"
#include "runtime/executor/model_options.h"
#include "runtime/parallel/layout.h"
#include "runtime/weights/tensor_table.h"

namespace lockstep {

struct Deployment {
  ParallelLayout layout;
  bool gpu = false;                  // It decides the limits that are not given.
  std::optional<int64_t> gpu_bytes;  // all of one GPU's memory, if it is known
};

// Of the rank that needs the most, in bytes.
struct Footprint {
  int64_t weights = 0;
  int64_t activations = 0;  // with RoPE's tables, a step's inputs and the exchange's buffers
  int64_t block = 0;        // of the full-attention group
  int64_t bounded = 0;      // all of the other cache groups
  int64_t state = 0;        // one sequence's or one snapshot's, in a recurrent group
  SchedulingLimits limits;
  int max_model_len = 0;
  // What the KV cache of a group would hold, with Deployment::gpu_bytes. 0 if it would not start.
  int64_t cache_tokens = 0;
  TensorTable table;  // whose pointers lead nowhere
  int experts = 0;    // of each layer
};

// `backend` gives the sizes of packed weights and the shapes that are accepted, and runs nothing.
// The table is whole only with `lists_tensors`.
absl::StatusOr<Footprint> MeasureFootprint(const ModelSpec& spec, const ModelOptions& options,
                                           const Deployment& deployment, Backend& backend,
                                           bool lists_tensors = true);

}  // namespace lockstep
