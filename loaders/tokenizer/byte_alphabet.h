// GPT-2's alphabet, in which a vocabulary spells bytes. A byte that is a visible Latin-1 character
// stands for itself; the other 68 take the code points from U+0100 on, in order.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "loaders/utf8.h"

namespace lockstep {

// The bytes that `token` spells, or nothing if it has a character outside the alphabet.
inline std::optional<std::string> SpelledBytes(std::string_view token) {
  static constexpr auto kByteOfCodePoint = [] {
    std::array<int16_t, 256 + 68> table{};
    table.fill(-1);
    int next_stand_in = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      table[visible ? byte : next_stand_in++] = byte;
    }
    return table;
  }();
  std::string bytes;
  while (!token.empty()) {
    const Utf8Unit unit = FirstUtf8Unit(token);
    if (unit.code_point >= std::ssize(kByteOfCodePoint) || kByteOfCodePoint[unit.code_point] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(kByteOfCodePoint[unit.code_point]);
    token.remove_prefix(unit.size);
  }
  return bytes;
}

}  // namespace lockstep
