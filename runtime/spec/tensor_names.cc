#include "runtime/spec/tensor_names.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace lockstep {

std::string TensorNames::Original(const std::string& name) const {
  return absl::StrReplaceAll(name, absl::StrContains(name, "experts.") ? expert_renames : renames);
}

std::vector<std::string> TensorNames::Aliases(const std::string& name) const {
  const std::string original = Original(name);
  std::vector<std::string> aliases;
  for (const std::string& alias : {original, absl::StrReplaceAll(original, saved_renames)}) {
    aliases.push_back(alias);
    if (alias.starts_with("layers.")) aliases.push_back("model." + alias);
  }
  // transformers 5.10 renames only the projection of an expert.
  if (const size_t expert = name.find("experts."); expert != std::string::npos) {
    aliases.push_back(name.substr(0, expert) + Original(name.substr(expert)));
  }
  return aliases;
}

}  // namespace lockstep
