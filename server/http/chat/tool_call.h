// Reads one tool call: the text that a model writes between <tool_call> and </tool_call>.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "server/http/chat/parameter_types.h"

namespace lockstep::http::chat {

enum class ToolCallFormat : uint8_t {
  kHermes,   // {"name": NAME, "arguments": {...}}: Qwen2.5 and Qwen3
  kQwenXml,  // <function=NAME><parameter=KEY>VALUE</parameter></function>: Qwen3-Coder, Qwen3.5
  kGlm,      // NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>: GLM-4.5 and later
};

// Those that a tokenizer may hold as tokens of their own.
inline constexpr std::string_view kArgumentTags = "<arg_key></arg_key><arg_value></arg_value>";

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object, whose numbers are spelt as the model wrote them

  bool operator==(const ToolCall&) const = default;
};

// Nothing unless `text` is exactly one call.
std::optional<ToolCall> ParseToolCall(ToolCallFormat format, std::string_view text,
                                      const ParameterTypes& types);

}  // namespace lockstep::http::chat
