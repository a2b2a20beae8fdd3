// What a model's folder says about text and sampling.
#pragma once

#include <filesystem>

#include "loaders/tokenizer/auto_tokenizer.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// The folder's tokenizer, if any. Its end-of-sequence token joins those of `spec`, as in vLLM
// and SGLang. The log says why a tokenizer that is there cannot be used.
absl::StatusOr<AutoTokenizer> LoadTokenizer(const std::filesystem::path& folder, ModelSpec& spec);

// A request's sampling parameters alone define its distribution, whatever generation_config.json
// suggests. vLLM differs, so the log names the keys that are passed over.
void LogUnusedSamplingDefaults(const std::filesystem::path& folder);

}  // namespace lockstep
