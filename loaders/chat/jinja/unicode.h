// Characters as Python's str sees them. Every text must be valid UTF-8.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::jinja {

struct Character {
  int32_t code_point;
  std::string_view bytes;
};

// Removes the first character of `text`, which must not be empty.
Character TakeCharacter(std::string_view& text);
int64_t CountCharacters(std::string_view text);
std::string EncodeCharacter(int32_t code_point);

bool IsSpace(int32_t code_point);
bool IsLineBreak(int32_t code_point);  // for splitlines
bool IsPrintable(int32_t code_point);  // for repr

std::string_view StripLeadingSpace(std::string_view text);
std::string_view StripTrailingSpace(std::string_view text);

// With the mappings to several characters, such as ß to SS, and with the final sigma.
std::string ToUpper(std::string_view text);
std::string ToLower(std::string_view text);
std::string Capitalize(std::string_view text);

// The offset of the first `part` from `start` on, or npos, in linear time.
size_t FindText(std::string_view text, std::string_view part, size_t start = 0);

}  // namespace lockstep::jinja
