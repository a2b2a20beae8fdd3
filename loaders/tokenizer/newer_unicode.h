// `tokenizers` classifies characters by Unicode 16, and the system's libraries may know only 14. So
// a newer character is classified as an older one of the same category and the same length in
// UTF-8.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// Any other character stands for itself.
int32_t OlderStandIn(int32_t code_point);

// Valid UTF-8 with every character at its old offset, or nothing if none is replaced.
std::optional<std::string> WithOlderStandIns(std::string_view text);

}  // namespace lockstep
