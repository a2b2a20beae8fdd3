#pragma once

#include "absl/status/status.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// Sets `layer_is_kept`, and its like in an MTP head, from config.json alone so that all ranks
// agree. A layer is kept unless the config lists some of its routed experts as not quantised.
absl::Status KeepExpertsQuantized(ModelSpec& spec);

}  // namespace lockstep
