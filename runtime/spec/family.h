// A family maps one model_type's config.json to a ModelSpec, and computes nothing.
//
// Each is a file in families/, named for its model_type, that defines `kFamily` in the namespace
// lockstep::families::MODEL_TYPE. The build finds it there. Sizes must be given in config.json, and
// options that are left out take the defaults of the family's class in transformers.
#pragma once

#include "loaders/config.h"
#include "loaders/tokenizer/registered_class.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

struct Family {
  const char* architecture;
  // Leaves any error in the Config's status.
  ModelSpec (*read)(const Config& json);
  RegisteredClass tokenizer;
  // The class of a release with a vision tower, if the family has those. Its `text_config` is what
  // `read` takes, and MODEL_TYPE_text names the text model by itself.
  const char* multimodal_architecture = nullptr;
};

}  // namespace lockstep
