#include "loaders/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "loaders/chat/jinja/unicode.h"
#include "loaders/utf8.h"

namespace lockstep::jinja {
namespace {

// The longer ones come first.
constexpr std::string_view kSymbols[] = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*",
                                         "/",  "%",  "~",  "[",  "]",  "(",  ")", "{", "}",
                                         "<",  ">",  "=",  ".",  ":",  "|",  ","};

bool TakePrefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool IsNameByte(char c) { return absl::ascii_isalnum(c) || c == '_'; }

size_t SpanOf(std::string_view text, size_t start, bool (*belongs)(char)) {
  while (start < text.size() && belongs(text[start])) ++start;
  return start;
}

size_t SkipDigits(std::string_view text, size_t start) {
  return SpanOf(text, start, [](char c) { return absl::ascii_isdigit(c); });
}

// Takes what follows a backslash in a string, and gives the text that it stands for in Python.
absl::StatusOr<std::string> TakeEscape(std::string_view& rest) {
  constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
  const char letter = rest.front();
  const bool octal = letter >= '0' && letter <= '7';
  if (!octal) rest.remove_prefix(1);
  if (letter == '\n') return "";
  if (const size_t place = kLetters.find(letter); place != std::string_view::npos) {
    return std::string(1, kMeanings[place]);
  }
  if (letter == 'N' || !absl::ascii_isascii(letter)) {
    return Invalid("%s", Unsupported("a backslash before N or before a character outside ASCII"));
  }
  const size_t most = octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  if (most == 0) return std::string{'\\', letter};
  uint32_t code_point = 0;
  const std::string field(rest.substr(0, most));
  const char* first = field.data();
  const size_t digits =
      std::from_chars(first, first + field.size(), code_point, octal ? 8 : 16).ptr - first;
  if ((!octal && digits != most) || code_point > 0x10FFFF) {
    return Invalid("a string has a broken \\%c escape", letter);
  }
  if (code_point >= 0xD800 && code_point <= 0xDFFF) {
    return Invalid("%s", Unsupported("the escape of a surrogate"));
  }
  rest.remove_prefix(digits);
  return EncodeCharacter(static_cast<int32_t>(code_point));
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  absl::StatusOr<std::vector<Token>> Run() && {
    while (!rest_.empty()) {
      const absl::Status status = TextAndTag();
      if (!status.ok()) return ErrorAt(Line(), std::string(status.message()));
    }
    tokens_.push_back({Token::kEnd, Line()});
    return std::move(tokens_);
  }

 private:
  int Line() {
    const size_t offset = source_.size() - rest_.size();
    line_ += std::ranges::count(source_.substr(counted_, offset - counted_), '\n');
    counted_ = offset;
    return line_;
  }

  absl::Status Emit(Token::Kind kind, std::string_view spelling, Value value = {}) {
    if (tokens_.size() == kMaxTokens) {
      return Invalid("the template has more than the limit of %d tokens", kMaxTokens);
    }
    tokens_.push_back({kind, Line(), std::string(spelling), std::move(value)});
    return absl::OkStatus();
  }

  // The next `size` bytes are a token.
  absl::Status EmitNext(Token::Kind kind, size_t size, Value value = {}) {
    LS_RETURN_IF_ERROR(Emit(kind, rest_.substr(0, size), std::move(value)));
    rest_.remove_prefix(size);
    return absl::OkStatus();
  }

  // Emits the next `size` bytes as data, less the space that the tag after them strips.
  absl::Status EmitData(size_t size) {
    std::string_view text = rest_.substr(0, size);
    const std::string_view tag = rest_.substr(size, 3);
    if (tag.size() == 3 && tag[2] == '-') {
      text = StripTrailingSpace(text);
    } else if (!tag.empty() && tag[1] != '{' && !tag.ends_with('+')) {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line =
          last_line > 0 || rest_.size() == source_.size() || rest_.data()[-1] == '\n';
      if (starts_line && StripLeadingSpace(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) {
      LS_RETURN_IF_ERROR(Emit(Token::kData, "", Value::Constant(std::string(text))));
    }
    rest_.remove_prefix(size);
    return absl::OkStatus();
  }

  // Steps over the two characters that open a tag, and over a - or + after them.
  static std::string_view InsideTag(std::string_view tag) {
    return tag.substr(tag.size() > 2 && (tag[2] == '-' || tag[2] == '+') ? 3 : 2);
  }

  // If `text` starts with the end of a tag, steps over it and over the space that it strips.
  static bool TakeTagEnd(std::string_view& text, std::string_view end) {
    const bool is_print = end == "}}";
    if (TakePrefix(text, end)) {
      if (!is_print) TakePrefix(text, "\n");
      return true;
    }
    const bool strips = text.starts_with('-');
    if (!(strips || (text.starts_with('+') && !is_print)) || !text.substr(1).starts_with(end)) {
      return false;
    }
    text.remove_prefix(1 + end.size());
    if (strips) text = StripLeadingSpace(text);
    return true;
  }

  absl::Status TextAndTag() {
    size_t start = 0;
    while (start < rest_.size() && !rest_.substr(start).starts_with("{{") &&
           !rest_.substr(start).starts_with("{%") && !rest_.substr(start).starts_with("{#")) {
      ++start;
    }
    LS_RETURN_IF_ERROR(EmitData(start));
    if (rest_.empty()) return absl::OkStatus();
    const char kind = rest_[1];
    rest_ = InsideTag(rest_);
    if (kind == '#') return SkipComment();
    if (kind == '{') return Tag(Token::kPrintBegin, "{{", Token::kPrintEnd, "}}");
    if (std::string_view raw = StripLeadingSpace(rest_); TakePrefix(raw, "raw")) {
      raw = StripLeadingSpace(raw);
      if (TakePrefix(raw, "%}") || (raw.starts_with('-') && TakeTagEnd(raw, "%}"))) {
        rest_ = raw;
        return RawBlock();
      }
    }
    return Tag(Token::kBlockBegin, "{%", Token::kBlockEnd, "%}");
  }

  absl::Status SkipComment() {
    for (std::string_view ahead = rest_; !ahead.empty(); ahead.remove_prefix(1)) {
      if (!TakeTagEnd(ahead, "#}")) continue;
      rest_ = ahead;
      return absl::OkStatus();
    }
    return Invalid("this comment has no #}");
  }

  absl::Status RawBlock() {
    for (size_t at = rest_.find("{%"); at != std::string_view::npos;
         at = rest_.find("{%", at + 1)) {
      std::string_view ahead = StripLeadingSpace(InsideTag(rest_.substr(at)));
      if (!TakePrefix(ahead, "endraw")) continue;
      ahead = StripLeadingSpace(ahead);
      if (!TakeTagEnd(ahead, "%}")) continue;
      LS_RETURN_IF_ERROR(EmitData(at));
      rest_ = ahead;
      return absl::OkStatus();
    }
    return Invalid("this `raw` has no `endraw`");
  }

  // A tag cannot end inside brackets, where }} may close two dicts.
  absl::Status Tag(Token::Kind begin, std::string_view open, Token::Kind end,
                   std::string_view close) {
    LS_RETURN_IF_ERROR(Emit(begin, open));
    for (int brackets = 0;;) {
      rest_ = StripLeadingSpace(rest_);
      if (rest_.empty()) return Invalid("the template ends before %s", close);
      if (std::string_view after = rest_; brackets == 0 && TakeTagEnd(after, close)) {
        LS_RETURN_IF_ERROR(Emit(end, close));
        rest_ = after;
        return absl::OkStatus();
      }
      const char first = rest_.front();
      if (first == '(' || first == '[' || first == '{') ++brackets;
      if ((first == ')' || first == ']' || first == '}') && --brackets < 0) {
        return Invalid("unexpected %c", first);
      }
      LS_RETURN_IF_ERROR(TokenInTag());
    }
  }

  absl::Status TokenInTag() {
    const char first = rest_.front();
    if (absl::ascii_isdigit(first)) return Number();
    if (first == '\'' || first == '"') return String();
    if (IsNameByte(first)) {
      const std::string name(rest_.substr(0, SpanOf(rest_, 0, IsNameByte)));
      if (name.size() > kMaxNameBytes) {
        return Invalid("a name is longer than the limit of %d bytes", kMaxNameBytes);
      }
      return EmitNext(Token::kName, name.size(), Value::Constant(name));
    }
    for (const std::string_view symbol : kSymbols) {
      if (rest_.starts_with(symbol)) return EmitNext(Token::kSymbol, symbol.size());
    }
    const std::string shown = Quoted(rest_.substr(0, FirstUtf8Unit(rest_).size));
    if (absl::ascii_isascii(first)) return Invalid("unexpected %s", shown);
    return Invalid("%s", Unsupported(shown + " in a name"));
  }

  absl::Status Number() {
    const size_t whole = SkipDigits(rest_, 0);
    size_t size = whole;
    if (rest_.data()[-1] != '.') {  // `rows.0.1` has two indices.
      if (rest_.substr(size).starts_with('.') && SkipDigits(rest_, size + 1) > size + 1) {
        size = SkipDigits(rest_, size + 1);
      }
      if (size + 1 < rest_.size() && absl::ascii_tolower(rest_[size]) == 'e') {
        const size_t digits = size + (rest_[size + 1] == '+' || rest_[size + 1] == '-' ? 2 : 1);
        if (SkipDigits(rest_, digits) > digits) size = SkipDigits(rest_, digits);
      }
    }
    const std::string text(rest_.substr(0, SpanOf(rest_, size, IsNameByte)));
    int64_t integer = 0;
    double real = 0;
    if (text.size() == whole && (whole == 1 || text[0] != '0') &&
        absl::SimpleAtoi(text, &integer)) {
      return EmitNext(Token::kNumber, size, Value::Int(integer));
    }
    if (text.size() == size && size > whole && absl::SimpleAtod(text, &real) &&
        std::isfinite(real)) {
      return EmitNext(Token::kNumber, size, Value::Float(real));
    }
    return Invalid("%s", Unsupported(absl::StrFormat("the number %s", Quoted(text))));
  }

  absl::Status String() {
    std::string text;
    std::string_view ahead = rest_.substr(1);
    while (!TakePrefix(ahead, rest_.substr(0, 1))) {
      if (ahead.size() < 2) return Invalid("this string has no closing quote");
      if (TakePrefix(ahead, "\\")) {
        LS_ASSIGN_OR_RETURN(const std::string meaning, TakeEscape(ahead));
        text += meaning;
      } else {
        text += TakeCharacter(ahead).bytes;
      }
    }
    LS_RETURN_IF_ERROR(Emit(Token::kString, "", Value::Constant(std::move(text))));
    rest_ = ahead;
    return absl::OkStatus();
  }

  const std::string_view source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  int line_ = 1;
  size_t counted_ = 0;  // bytes whose line ends `line_` includes
};

}  // namespace

absl::StatusOr<std::vector<Token>> Tokenize(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return Invalid("the template has %d bytes; the limit is %d", source.size(), kMaxSourceBytes);
  }
  if (const size_t valid = ValidUtf8Length(source); valid < source.size()) {
    return ErrorAt(1 + std::ranges::count(source.substr(0, valid), '\n'), "this is not UTF-8");
  }
  std::string normalized = absl::StrReplaceAll(std::string(source), {{"\r\n", "\n"}, {"\r", "\n"}});
  if (normalized.ends_with('\n')) normalized.pop_back();
  return Lexer(normalized).Run();
}

}  // namespace lockstep::jinja
