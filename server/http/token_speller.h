#pragma once

#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "loaders/tokenizer/detokenizer.h"

namespace lockstep::http {

// Spells the tokens of one sequence for its log-probs, as vLLM does: a character that takes several
// tokens belongs to the last of them, so that the spellings add up to the text.
class TokenSpeller {
 public:
  // With no tokenizer, a token is spelled "token_id:N".
  explicit TokenSpeller(const Tokenizer* tokenizer) {
    if (tokenizer != nullptr) detokenizer_.emplace(*tokenizer, /*skip_special_tokens=*/false);
  }

  // A candidate for the next position.
  std::string Peek(int32_t token) const { return TokenSpeller(*this).Push(token); }
  // The sequence's next token.
  std::string Push(int32_t token) {
    return detokenizer_ ? detokenizer_->Push(token) : absl::StrCat("token_id:", token);
  }

 private:
  std::optional<Detokenizer> detokenizer_;
};

}  // namespace lockstep::http
