// A regular expression, run by Oniguruma as `tokenizers` runs those of a tokenizer.json.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"

struct re_pattern_buffer;

namespace lockstep {

// Immutable, and safe to use from any thread.
class Regex {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  // `pattern` is in Oniguruma's own syntax.
  static absl::StatusOr<std::unique_ptr<Regex>> Compile(std::string_view pattern);
  // In the Perl-like syntax of Python's `re`.
  static absl::StatusOr<std::unique_ptr<Regex>> Perl(std::string_view pattern);
  static absl::StatusOr<std::unique_ptr<Regex>> Literal(std::string_view text);
  Regex(const Regex&) = delete;
  Regex& operator=(const Regex&) = delete;
  ~Regex();

  // The first match that begins at or after `from`. `text` must be valid UTF-8, and `from` the
  // start of a character: checking on each call would make splitting quadratic.
  absl::StatusOr<std::optional<Match>> Find(std::string_view text, size_t from) const;

 private:
  enum class Syntax { kOniguruma, kPython, kLiteral };

  Regex() = default;
  static absl::StatusOr<std::unique_ptr<Regex>> Build(std::string_view pattern, Syntax syntax);

  re_pattern_buffer* program_ = nullptr;
  re_pattern_buffer* for_long_runs_ = nullptr;  // finds the same with less memory; may be null
};

}  // namespace lockstep
