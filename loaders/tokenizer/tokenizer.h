// Byte-level BPE from a tokenizer.json, with the ids and text that Hugging Face's `tokenizers`
// gives. docs/tokenizer.md lists what a file may use. auto_tokenizer.h loads a whole folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

struct TokenizerSpec;

// Immutable, and safe to use from any thread.
class Tokenizer {
 public:
  // Refuses, by name, any step or option that it does not implement. Every error starts with the
  // path; a missing file is NOT_FOUND.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(
      const std::filesystem::path& tokenizer_json);
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Make(TokenizerSpec spec);
  ~Tokenizer();

  // `add_special_tokens` applies the file's template, such as a leading BOS. Special tokens that
  // are spelled out in `text` are recognised either way. Invalid UTF-8 is an INVALID_ARGUMENT.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens) const;

  // Always valid UTF-8: bytes that form no character become U+FFFD. An id with no text, such as
  // one in the padding of a model's vocabulary, gives nothing.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // What `id` adds to a text. It may begin or end inside a character.
  std::string_view Bytes(int32_t id, bool skip_special_tokens) const;

  // The highest id + 1.
  int32_t size() const;

 private:
  struct Pipeline;

  explicit Tokenizer(std::unique_ptr<const Pipeline> pipeline);

  std::unique_ptr<const Pipeline> pipeline_;
};

}  // namespace lockstep
