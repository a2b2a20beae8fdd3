// From a config's text to tokens.
#pragma once

#include <string>
#include <string_view>

#include "loaders/aoa/program.h"

namespace lockstep::aoa {

struct Token {
  enum Kind : uint8_t { kEnd, kName, kNumber, kString, kVariable, kMark, kBad };

  Kind kind = kEnd;
  std::string text;  // for kBad, the problem
  Place place;
  size_t offset = 0;

  bool Is(std::string_view mark) const { return kind == kMark && text == mark; }
};

// Line ends are blanks like any other, since statements need no separator.
class Lexer {
 public:
  // The text must outlive it.
  Lexer(std::string_view text, int entry) : text_(text), place_{.entry = entry} {}

  Token Next();

  // The text from `begin` to `end` without comments, on one line of ASCII.
  std::string Shown(size_t begin, size_t end) const;
  size_t LineEnd(size_t offset) const { return text_.find_first_of("\r\n", offset); }

 private:
  Token Bad(std::string problem) const { return {Token::kBad, std::move(problem), place_, at_}; }
  void SkipBlanks();

  std::string_view text_;
  size_t at_ = 0;
  Place place_;
};

}  // namespace lockstep::aoa
