// What a tokenizer.json asks for, as plain data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Tables are indexed by id, so one stray id must not size them.
inline constexpr int32_t kMaxTokenId = (1 << 22) - 1;

struct SplitSpec {
  enum class Keep { kBoth, kMatches, kGaps };
  std::string pattern;  // in Oniguruma's syntax, unless `literal`
  bool literal = false;
  Keep keep = Keep::kBoth;
};

// The splits in order, and then the ByteLevel step with its two options.
struct PreTokenizerSpec {
  std::vector<SplitSpec> splits;
  bool add_prefix_space = false;
  bool use_gpt2_pattern = false;
};

// Tokens are spelled in the byte alphabet.
struct BpeSpec {
  std::vector<std::pair<std::string, int32_t>> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;  // earliest first
  bool ignore_merges = false;                               // for a piece that is a token itself
  std::optional<std::string> unknown_token;
  bool fuse_unknown = false;
};

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool special = false;
  bool normalized = false;   // is looked for after normalisation, not before
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it
  bool single_word = false;  // counts only with no word character on either side
};

struct TokenizerSpec {
  bool nfc = false;
  PreTokenizerSpec pre_tokenizer;
  BpeSpec bpe;
  std::vector<AddedToken> added_tokens;
  std::vector<int32_t> prefix_ids;  // the template's special tokens
  std::vector<int32_t> suffix_ids;
  bool split_special_tokens = false;  // in a text they count as ordinary characters
};

// Every error names the field.
absl::StatusOr<TokenizerSpec> ParseTokenizerSpec(const nlohmann::json& file);
// Here it starts with the path too.
absl::StatusOr<TokenizerSpec> ReadTokenizerSpec(const std::filesystem::path& path);

}  // namespace lockstep
