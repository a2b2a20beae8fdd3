#include "runtime/executor/text_files.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status.h"
#include "loaders/config.h"
#include "runtime/spec/read_spec.h"

namespace lockstep {

absl::StatusOr<AutoTokenizer> LoadTokenizer(const std::filesystem::path& folder, ModelSpec& spec) {
  LS_ASSIGN_OR_RETURN(AutoTokenizer loaded,
                      AutoTokenizer::Load(folder, TokenizerClassOf(spec.model_type)));
  if (!loaded.warning.empty()) LogWarning("%s", loaded.warning);
  const std::optional<int32_t> eos = loaded.eos_token_id;
  if (eos && *eos < spec.vocab_size && std::ranges::count(spec.eos_token_ids, *eos) == 0) {
    spec.eos_token_ids.push_back(*eos);
  }
  return loaded;
}

void LogUnusedSamplingDefaults(const std::filesystem::path& folder) {
  const absl::StatusOr<Config> generation = Config::Read(folder / "generation_config.json");
  if (!generation.ok()) return;  // ReadModelSpec reports a file that is broken.
  std::vector<std::string> keys = {"temperature", "top_k",          "top_p",
                                   "min_p",       "max_new_tokens", "repetition_penalty"};
  std::erase_if(keys, [&](const std::string& key) { return !generation->Has(key); });
  if (keys.empty()) return;
  LogInfo("generation_config.json's sampling defaults (%s) are not used; give them in each request",
          absl::StrJoin(keys, ", "));
}

}  // namespace lockstep
