// A model's multi-token prediction (MTP) head: its layer, and the names of its tensors.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// Sets `spec.mtp`, or says why the model has no head to serve.
absl::Status AddMtpHead(ModelSpec& spec);

// The error for a head that cannot be served, with the way out.
absl::Status RefuseMtp(const std::string& why);

struct MtpNames {
  std::string prefix;  // of all its tensors
  std::string layer;   // the prefix of those of its decoder layer
  // Modules, by their whole names.
  std::string embedding_norm, hidden_norm, projection, final_norm;
  std::vector<std::string> repeated;  // copies of the model's embedding and LM head
};

MtpNames MtpNamesOf(const ModelSpec& spec);

}  // namespace lockstep
