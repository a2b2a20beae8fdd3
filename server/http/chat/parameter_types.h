// Qwen3.5 and GLM write a string argument bare, so only its schema tells the string "1" from the
// number 1.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "server/http/input.h"

namespace lockstep::http::chat {

class ParameterTypes {
 public:
  ParameterTypes() = default;
  // `tools` is OpenAI's list. Whatever in it is no JSON Schema says nothing.
  explicit ParameterTypes(const Input& tools);

  // Text that spells a JSON value or a Python literal is that value, unless the schema allows a
  // string and not that value's type. Any other text is a string.
  std::string ToJson(const std::string& tool, const std::string& parameter,
                     std::string_view text) const;

 private:
  std::map<std::string, std::map<std::string, uint8_t>> types_;  // a bit for each JSON type
};

}  // namespace lockstep::http::chat
