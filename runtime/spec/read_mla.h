// The families whose attention descends from DeepSeek's. Errors go to the Config's status.
#pragma once

#include "loaders/config.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

ModelConfig ReadDeepseekV3(const Config& json);
ModelConfig ReadGlmMoeDsa(const Config& json);
ModelConfig ReadDeepseekV4(const Config& json);

}  // namespace lockstep
