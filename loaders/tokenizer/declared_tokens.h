// The tokens that a folder declares outside its vocabulary, and how transformers adds them.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>

#include "loaders/tokenizer/spec.h"

namespace lockstep {

class DeclaredTokens {
 public:
  // `settings` are tokenizer_config.json's, and `listed` is tokenizer.json's added_tokens or null.
  // Unless the settings have added_tokens_decoder, it reads special_tokens_map.json and
  // added_tokens.json too. `defaults` are the class's, such as {"eos_token": "<|endoftext|>"}.
  static absl::StatusOr<DeclaredTokens> Read(const std::filesystem::path& folder,
                                             nlohmann::json settings, const nlohmann::json& listed,
                                             const nlohmann::json& defaults);

  // A token that the spec lacks gets the next free id. It is an error if it was declared with
  // another. With `plain_specials`, special tokens lose their options, such as `lstrip`.
  absl::Status AddTo(TokenizerSpec& spec, bool plain_specials);

  // The id of the token in a role such as "eos_token". Before AddTo, only declared ids are known.
  std::optional<int32_t> IdOf(const std::string& role) const;

  // The content of the token in each role.
  const std::map<std::string, std::string>& roles() const { return roles_; }

 private:
  absl::Status ReadSpecials(const nlohmann::json& settings);
  absl::Status ReadAddedTokensFile(const std::filesystem::path& path);
  bool HasRole(const std::string& content) const;
  bool IsSpecial(const std::string& content) const;

  std::map<int32_t, AddedToken> numbered_;
  std::map<std::string, std::string> roles_;  // the content of each
  std::vector<AddedToken> specials_;          // those with a role, and then the extra ones
};

}  // namespace lockstep
