#include "loaders/json_syntax.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "loaders/utf8.h"

namespace lockstep {
namespace {

constexpr std::pair<std::string_view, const char*> kJsonSlips[] = {
    {"//", "JSON has no comments; remove this one"},
    {"/*", "JSON has no comments; remove this one"},
    {"#", "JSON has no comments; remove this one"},
    {"'", "JSON has no single quotes; use double ones"},
    {"“", "JSON has no curly quotes; use straight ones"},
    {"True", "JSON spells it true"},
    {"False", "JSON spells it false"},
    {"None", "JSON spells it null"},
    // Python's json module writes these by default.
    {"NaN", "NaN and Infinity are not JSON; write a finite number"},
    {"Infinity", "NaN and Infinity are not JSON; write a finite number"},
    {{"\0", 1}, "a NUL byte; JSON must be UTF-8 text"},
    {"\xFF\xFE", "a UTF-16 byte-order mark; JSON must be UTF-8 text"}};

// Each method that is named after a part of the grammar steps over one, or records an error and
// returns false.
class JsonChecker {
 public:
  explicit JsonChecker(std::string_view text)
      : begin_(text.data()), at_(begin_), end_(begin_ + text.size()) {}

  absl::StatusOr<std::string_view> Document() && {
    Space();
    const char* start = at_;
    if (!Value(0)) return error_;
    const std::string_view value(start, at_);
    Space();
    if (at_ != end_ && !Unexpected("the end")) return error_;
    return value;
  }

 private:
  // At the end it is a NUL, which no rule takes.
  char Next() const { return at_ != end_ ? *at_ : '\0'; }
  std::string_view Rest() const { return {at_, end_}; }

  bool Take(char wanted) {
    if (Next() != wanted) return false;
    ++at_;
    return true;
  }

  bool Take(std::string_view word) {
    if (!Rest().starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  void Space() {
    while (Next() == ' ' || Next() == '\n' || Next() == '\r' || Next() == '\t') ++at_;
  }

  bool Value(int depth) {
    const char first = Next();
    if (first == '-' || (first >= '0' && first <= '9')) return Number();
    if (first == '"') return String();
    if (first == '[' || first == '{') return Container(depth + 1);
    return Take("true") || Take("false") || Take("null") || Unexpected("a value");
  }

  bool Container(int depth) {
    if (depth > kMaxJsonDepth) {
      return Fail(absl::StrCat("nested deeper than the limit of ", kMaxJsonDepth, " levels"));
    }
    const bool object = *at_++ == '{';
    const char close = object ? '}' : ']';
    Space();
    if (Take(close)) return true;
    while ((!object || Key()) && Value(depth)) {
      Space();
      if (Take(close)) return true;
      if (!Take(',')) return Unexpected(object ? "',' or '}'" : "',' or ']'");
      Space();
      if (Next() == close) {
        return Fail(absl::StrFormat("unexpected '%c'; JSON has no trailing commas", close));
      }
    }
    return false;
  }

  // With its colon.
  bool Key() {
    if (Next() != '"') return Unexpected("a key in double quotes");
    if (!String()) return false;
    Space();
    if (!Take(':')) return Unexpected("':'");
    Space();
    return true;
  }

  bool Digits() {
    const char* start = at_;
    while (Next() >= '0' && Next() <= '9') ++at_;
    return at_ != start || Unexpected("a digit");
  }

  bool Number() {
    const char* start = at_;
    Take('-');
    if (!Take('0') && !Digits()) return false;
    if (Take('.') && !Digits()) return false;
    const bool exponent = Take('e') || Take('E');
    if (exponent && !Take('+')) Take('-');
    if (exponent && !Digits()) return false;

    constexpr int kAlwaysFiniteDigits = 308;
    if (!exponent && at_ - start <= kAlwaysFiniteDigits) return true;
    double value = 0;
    if (absl::SimpleAtod({start, static_cast<size_t>(at_ - start)}, &value) &&
        std::isfinite(value)) {
      return true;
    }
    --at_;
    return Fail("number out of range");
  }

  bool String() {
    for (++at_; at_ != end_;) {
      const uint8_t byte = *at_;
      if (byte == '"') return Take('"');
      if (byte == '\\') {
        if (!Escape()) return false;
      } else if (byte < ' ') {
        return Fail(
            absl::StrFormat("invalid string: write this control character as \\u%04x", byte));
      } else if (byte < 0x80) {
        ++at_;
      } else if (const Utf8Unit unit = FirstUtf8Unit(Rest()); unit.kind == Utf8Unit::kCharacter) {
        at_ += unit.size;
      } else {
        return Fail("invalid string: ill-formed UTF-8");
      }
    }
    return Fail("invalid string: missing closing quote");
  }

  bool Escape() {
    if (const std::optional<uint16_t> unit = TakeUtf16Unit()) {
      const auto surrogate = [](uint16_t any, int first) { return (any & 0xFC00) == first; };
      const bool whole = surrogate(*unit, 0xD800) ? surrogate(TakeUtf16Unit().value_or(0), 0xDC00)
                                                  : !surrogate(*unit, 0xDC00);
      return whole || Fail("invalid string: half of a surrogate pair");
    }
    ++at_;
    if (std::string_view(R"("\/bfnrt)").find(Next()) == std::string_view::npos) {
      return Fail(R"(invalid string: not an escape; write a backslash as \\)");
    }
    ++at_;
    return true;
  }

  // \uXXXX
  std::optional<uint16_t> TakeUtf16Unit() {
    uint16_t unit = 0;
    if (Rest().size() < 6 || !Rest().starts_with("\\u") ||
        std::from_chars(at_ + 2, at_ + 6, unit, 16).ptr != at_ + 6) {
      return std::nullopt;
    }
    at_ += 6;
    return unit;
  }

  bool Unexpected(const char* expected) {
    if (at_ == end_) return Fail(absl::StrCat("unexpected end of input; expected ", expected));
    for (const auto& [start, advice] : kJsonSlips) {
      if (Rest().starts_with(start)) return Fail(advice);
    }
    return Fail(
        absl::StrFormat("unexpected '%s'; expected %s", absl::CHexEscape({at_, 1}), expected));
  }

  // Columns count characters, as editors do.
  bool Fail(const std::string& reason) {
    const std::string_view before(begin_, at_);
    const std::string_view line = before.substr(before.rfind('\n') + 1);
    const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    error_ = Invalid("line %d, column %d: %s", std::ranges::count(before, '\n') + 1,
                     std::ranges::count_if(line, starts_character) + 1, reason);
    return false;
  }

  const char* const begin_;
  const char* at_;
  const char* const end_;
  absl::Status error_;
};

const char* JsonTypeStartingWith(char first) {
  if (first == '[') return "array";
  if (first == '"') return "string";
  if (first == 'n') return "null";
  return first == 't' || first == 'f' ? "boolean" : "number";
}

}  // namespace

absl::StatusOr<std::string_view> CheckJsonValue(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  return JsonChecker(text).Document();
}

absl::StatusOr<std::string_view> CheckJsonObject(std::string_view text) {
  LS_ASSIGN_OR_RETURN(const std::string_view value, CheckJsonValue(text));
  if (value.front() == '{') return value;
  return Invalid("holds a JSON %s, expected an object", JsonTypeStartingWith(value.front()));
}

}  // namespace lockstep
