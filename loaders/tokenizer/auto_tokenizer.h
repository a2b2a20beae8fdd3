// A model folder's tokenizer, as transformers' AutoTokenizer builds it without remote code.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "loaders/tokenizer/registered_class.h"
#include "loaders/tokenizer/tokenizer.h"

namespace lockstep {

struct AutoTokenizer {
  // A file that is there and broken is an error. A folder with no tokenizer is none.
  static absl::StatusOr<AutoTokenizer> Load(const std::filesystem::path& folder,
                                            RegisteredClass registered);

  std::unique_ptr<Tokenizer> tokenizer;  // null if the folder has none in a form that can be read
  std::optional<int32_t> eos_token_id;   // which may be known even then
  std::string warning;                   // why there is none, if the folder seems to have one
  std::map<std::string, std::string> special_tokens;  // by role, such as "bos_token"
};

}  // namespace lockstep
