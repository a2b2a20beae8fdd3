// Splits a template into tokens, with Jinja2's trim_blocks and lstrip_blocks on.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

inline constexpr size_t kMaxSourceBytes = 1 << 20;
inline constexpr size_t kMaxTokens = 50'000;
inline constexpr size_t kMaxNameBytes = 200;

struct Token {
  enum Kind {
    kData,  // text between tags
    kPrintBegin,
    kPrintEnd,
    kBlockBegin,
    kBlockEnd,
    kName,
    kSymbol,
    kString,
    kNumber,
    kEnd,
  };

  Kind kind = kEnd;
  int line = 0;
  std::string spelling;  // empty for data and strings
  Value value;           // of data, a name, a string or a number
};

// The last token is a kEnd. Comments are dropped, and every kind of line end becomes \n.
absl::StatusOr<std::vector<Token>> Tokenize(std::string_view source);

}  // namespace lockstep::jinja
