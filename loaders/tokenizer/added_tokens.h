// Finds added tokens, such as <|im_start|>, which bypass the pre-tokenizer and BPE.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "loaders/tokenizer/spec.h"

namespace lockstep {

// Immutable, and safe to use from any thread.
class AddedTokenFinder {
 public:
  // Ordinary text, which may be empty, and the added token after it.
  struct Segment {
    std::string_view text;
    std::optional<int32_t> id;
  };

  AddedTokenFinder() = default;
  // No token may be empty. Of tokens with the same content, the last counts. With `split_special`,
  // a special token is left in the text.
  AddedTokenFinder(std::vector<AddedToken> tokens, bool split_special);

  // Cuts valid UTF-8 at the leftmost, and there the longest, tokens. The last segment has no id.
  std::vector<Segment> Split(std::string_view text) const;

 private:
  // The longest token that `text` starts with, or null.
  const AddedToken* LongestAtStart(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // sorted by content
  bool split_special_ = false;
};

}  // namespace lockstep
