#include "loaders/aoa/lexer.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace lockstep::aoa {
namespace {

constexpr size_t kLongestToken = 512;
constexpr size_t kLongestShown = 256;

bool IsOneOf(char c, std::string_view set) { return set.find(c) != set.npos; }

}  // namespace

Token Lexer::Next() {
  SkipBlanks();
  Token token{.place = place_, .offset = at_};
  if (at_ == text_.size()) return token;
  const std::string_view rest = text_.substr(at_);
  const auto run = [&](auto belongs) -> size_t {
    return std::find_if_not(rest.begin() + 1, rest.end(), belongs) - rest.begin();
  };
  const char first = rest[0];
  size_t length = rest.starts_with("->") ? 2 : 1;
  if (absl::ascii_isdigit(first)) {
    token.kind = Token::kNumber;
    length = run(absl::ascii_isdigit);
  } else if (absl::ascii_isalpha(first) || IsOneOf(first, "_@$")) {
    token.kind = first == '$' ? Token::kVariable : Token::kName;
    length = run([](char c) { return absl::ascii_isalnum(c) || IsOneOf(c, "_.$*^"); });
  } else if (IsOneOf(first, "'\"")) {
    token.kind = Token::kString;
    length = run([&](char c) { return c != first && absl::ascii_isprint(c); }) + 1;
    if (length > rest.size() || rest[length - 1] != first) return Bad("the quote is not closed");
  } else if (length == 2 || IsOneOf(first, "=,:[]")) {
    token.kind = Token::kMark;
  } else {
    return Bad(absl::ascii_isascii(first)
                   ? absl::StrCat("illegal character ", Quoted(rest.substr(0, 1)))
                   : "a character that is not ASCII, such as a curly quote or a no-break space");
  }
  if (length > kLongestToken) return Bad(absl::StrCat("over ", kLongestToken, " characters"));
  token.text = token.kind == Token::kString ? rest.substr(1, length - 2) : rest.substr(0, length);
  at_ += length;
  place_.column += static_cast<int>(length);
  return token;
}

std::string Lexer::Shown(size_t begin, size_t end) const {
  std::string shown;
  bool comment = false;
  for (const char c : text_.substr(begin, end - begin)) {
    comment = c == '#' || (comment && !IsOneOf(c, "\r\n"));
    if (comment) continue;
    if (!absl::ascii_isspace(c)) {
      shown += absl::ascii_isprint(c) ? c : '?';
    } else if (!shown.ends_with(' ')) {
      shown += ' ';
    }
    if (shown.size() > kLongestShown) break;
  }
  absl::StripAsciiWhitespace(&shown);
  return shown;
}

void Lexer::SkipBlanks() {
  for (bool comment = false; at_ < text_.size(); ++at_) {
    const char c = text_[at_];
    if (c == '\n' || (c == '\r' && text_.substr(at_, 2) != "\r\n")) {
      place_ = {place_.entry, place_.line + 1, 1};
      comment = false;
      continue;
    }
    comment |= c == '#';
    if (!comment && !absl::ascii_isspace(c)) return;
    ++place_.column;
  }
}

}  // namespace lockstep::aoa
