// What a model's folder says about text and sampling.
#pragma once

#include <filesystem>
#include <memory>

#include "loaders/tokenizer/tokenizer.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// The folder's tokenizer, or null. Its end-of-sequence token joins those of `spec`, as in vLLM
// and SGLang. The log says why a tokenizer that is there cannot be used.
absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer(const std::filesystem::path& folder,
                                                         ModelSpec& spec);

// A request's sampling parameters alone define its distribution, whatever generation_config.json
// suggests. vLLM differs, so the log names the keys that are passed over.
void LogUnusedSamplingDefaults(const std::filesystem::path& folder);

}  // namespace lockstep
