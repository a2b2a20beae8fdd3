#include "loaders/chat/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "loaders/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr int32_t kCapitalSigma = 0x3A3;
constexpr int32_t kCapitalIWithDot = 0x130;
constexpr int32_t kYpogegrammeni = 0x345;  // the iota below a Greek vowel, which folds to an iota

bool IsWithin(int32_t code_point, int32_t first, int32_t last) {
  return code_point >= first && code_point <= last;
}

// Unicode's Case_Ignorable: marks, modifiers, and the punctuation that stands inside words.
bool IsCaseIgnorable(int32_t c) {
  constexpr int32_t kInsideWords[] = {'\'',   '.',    ':',    0xB7,   0x387,  0x55F,
                                      0x5F4,  0x2018, 0x2019, 0x2024, 0x2027, 0xFE13,
                                      0xFE52, 0xFE55, 0xFF07, 0xFF0E, 0xFF1A};
  const utf8proc_category_t category = utf8proc_category(c);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
         category == UTF8PROC_CATEGORY_SK || std::ranges::count(kInsideWords, c) > 0;
}

// Unicode's Cased, for a character that is not Case_Ignorable. Beside letters it has the ordinal
// indicators, Roman numerals, and letters in circles and squares.
bool IsCased(int32_t c) {
  const utf8proc_category_t category = utf8proc_category(c);
  return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL ||
         category == UTF8PROC_CATEGORY_LT || c == 0xAA || c == 0xBA ||
         IsWithin(c, 0x2160, 0x217F) || IsWithin(c, 0x24B6, 0x24E9) ||
         IsWithin(c, 0x1F130, 0x1F149) || IsWithin(c, 0x1F150, 0x1F169) ||
         IsWithin(c, 0x1F170, 0x1F189);
}

bool StartsWithCased(std::string_view text) {
  while (!text.empty()) {
    const int32_t next = TakeCharacter(text).code_point;
    if (!IsCaseIgnorable(next)) return IsCased(next);
  }
  return false;
}

// utf8proc maps case one to one. The characters whose capitals are several are those that fold to
// several, and the capitals are those of what they fold to.
class CaseFolding {
 public:
  explicit CaseFolding(int32_t c) {
    if (c < 0x80 || utf8proc_category(c) == UTF8PROC_CATEGORY_LU) return;
    size_ =
        utf8proc_decompose_char(c, folded_.data(), std::ssize(folded_), UTF8PROC_CASEFOLD, nullptr);
  }

  bool expands() const { return size_ > 1; }
  std::span<const int32_t> characters() const { return std::span(folded_).first(size_); }

 private:
  std::array<int32_t, 4> folded_ = {};
  utf8proc_ssize_t size_ = 0;
};

std::string ToTitle(int32_t c) {
  const CaseFolding folding(c);
  const bool simple = !folding.expands() || utf8proc_category(c) == UTF8PROC_CATEGORY_LT ||
                      utf8proc_category(utf8proc_totitle(c)) == UTF8PROC_CATEGORY_LT;
  if (simple) return EncodeCharacter(utf8proc_totitle(c));
  std::string title;
  bool started = false;
  for (const int32_t part : folding.characters()) {
    const bool iota_below = started && part == utf8proc_tolower(utf8proc_toupper(kYpogegrammeni));
    title += EncodeCharacter(iota_below ? kYpogegrammeni : started ? part : utf8proc_toupper(part));
    started = started || IsCased(part);
  }
  return title;
}

// `after_cased` says whether a cased character comes before `text`, ignorable ones aside.
std::string LowerAfter(std::string_view text, bool after_cased) {
  std::string lower;
  while (!text.empty()) {
    const int32_t c = TakeCharacter(text).code_point;
    if (c == kCapitalSigma && after_cased && !StartsWithCased(text)) {
      lower += "\u03C2";
    } else {
      lower += c == kCapitalIWithDot ? "i\u0307" : EncodeCharacter(utf8proc_tolower(c));
    }
    if (!IsCaseIgnorable(c)) after_cased = IsCased(c);
  }
  return lower;
}

}  // namespace

Character TakeCharacter(std::string_view& text) {
  const Utf8Unit unit = FirstUtf8Unit(text);
  const Character character{unit.code_point, text.substr(0, unit.size)};
  text.remove_prefix(unit.size);
  return character;
}

int64_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::string EncodeCharacter(int32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes = {};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data())};
}

bool IsSpace(int32_t c) {
  if (c < 0x80) return IsWithin(c, '\t', '\r') || IsWithin(c, 0x1C, ' ');
  return IsLineBreak(c) || utf8proc_category(c) == UTF8PROC_CATEGORY_ZS;
}

bool IsLineBreak(int32_t c) {
  return IsWithin(c, '\n', '\r') || IsWithin(c, 0x1C, 0x1E) || c == 0x85 || c == 0x2028 ||
         c == 0x2029;
}

bool IsPrintable(int32_t c) {
  if (c < 0x80) return IsWithin(c, ' ', '~');
  const utf8proc_category_t category = utf8proc_category(c);
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

std::string_view StripLeadingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(FirstUtf8Unit(text).code_point)) TakeCharacter(text);
  return text;
}

std::string_view StripTrailingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(LastUtf8Unit(text).code_point)) {
    text.remove_suffix(LastUtf8Unit(text).size);
  }
  return text;
}

std::string ToUpper(std::string_view text) {
  std::string upper;
  while (!text.empty()) {
    const int32_t c = TakeCharacter(text).code_point;
    if (const CaseFolding folding(c); folding.expands()) {
      for (const int32_t part : folding.characters()) {
        upper += EncodeCharacter(utf8proc_toupper(part));
      }
    } else {
      upper += EncodeCharacter(utf8proc_toupper(c));
    }
  }
  return upper;
}

std::string ToLower(std::string_view text) { return LowerAfter(text, false); }

std::string Capitalize(std::string_view text) {
  if (text.empty()) return "";
  const int32_t first = TakeCharacter(text).code_point;
  return ToTitle(first) + LowerAfter(text, IsCased(first) && !IsCaseIgnorable(first));
}

size_t FindText(std::string_view text, std::string_view part, size_t start) {
  if (part.empty()) return start;
  if (part.size() > text.size() - start) return std::string_view::npos;
  const void* found = memmem(text.data() + start, text.size() - start, part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

}  // namespace lockstep::jinja
