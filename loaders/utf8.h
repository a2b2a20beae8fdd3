// Reading UTF-8 that may be broken or unfinished. utf8proc's reader only says that a sequence is
// bad: it tells neither how many bytes one U+FFFD stands for, nor whether more input could help.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace lockstep {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// A character, or else the longest start of one, or else a single byte: the "maximal subpart" that
// Unicode, Rust and Python replace by one U+FFFD.
struct Utf8Unit {
  enum Kind { kCharacter, kInvalid, kUnfinished };
  Kind kind;
  size_t size;
  int32_t code_point = 0;  // of a kCharacter
};

// `bytes` must not be empty.
inline Utf8Unit FirstUtf8Unit(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {Utf8Unit::kCharacter, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Unit::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values above U+10FFFF.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  int32_t code_point = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Utf8Unit::kUnfinished, i};
    const uint8_t byte = bytes[i];
    if (byte < lowest || byte > highest) return {Utf8Unit::kInvalid, i};
    code_point = code_point << 6 | (byte & 0x3F);
    lowest = 0x80;
    highest = 0xBF;
  }
  return {Utf8Unit::kCharacter, size, code_point};
}

// `text` must be valid and not empty.
inline Utf8Unit LastUtf8Unit(std::string_view text) {
  size_t start = text.size() - 1;
  while ((text[start] & 0xC0) == 0x80) --start;
  return FirstUtf8Unit(text.substr(start));
}

// The length of the longest valid start of `bytes`.
inline size_t ValidUtf8Length(std::string_view bytes) {
  size_t length = 0;
  while (length < bytes.size()) {
    const Utf8Unit unit = FirstUtf8Unit(bytes.substr(length));
    if (unit.kind != Utf8Unit::kCharacter) break;
    length += unit.size;
  }
  return length;
}

}  // namespace lockstep
