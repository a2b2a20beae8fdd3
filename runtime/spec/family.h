#pragma once

#include "loaders/config.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

struct Family {
  const char* model_type;
  const char* architecture;
  // Leaves any error in the Config's status.
  ModelConfig (*read)(const Config& json);
};

// Null, with an error in the Config's status, for a model that is not served.
const Family* FindFamily(const Config& json);

}  // namespace lockstep
