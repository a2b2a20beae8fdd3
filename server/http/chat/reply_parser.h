// Splits an assistant's reply into reasoning, content and tool calls while it is being generated.
//
// A whole reply goes through the same code as a stream, and where the text is cut changes nothing.
// Only the tags and the newlines beside them are dropped. A call that cannot be read stays in the
// content, as it was written.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/chat/tool_call.h"

namespace lockstep::http::chat {

inline constexpr std::string_view kThink = "<think>", kThinkEnd = "</think>";
inline constexpr std::string_view kCall = "<tool_call>", kCallEnd = "</tool_call>";

enum class Reasoning : uint8_t {
  kNone,
  kOptional,  // The reply may begin with <think>.
  kOpen,      // The prompt ends with <think>.
  kUnderWay,  // The prompt ends further inside it.
};

struct ReplySyntax {
  Reasoning reasoning = Reasoning::kNone;
  std::optional<ToolCallFormat> tool_calls;
  ParameterTypes types;
};

struct ReplyParts {
  std::string reasoning, content;
  std::vector<ToolCall> tool_calls;

  bool operator==(const ReplyParts&) const = default;
};

class ReplyParser {
 public:
  // `syntax` must outlive it.
  explicit ReplyParser(const ReplySyntax& syntax);

  // Appends to `parts` what has become certain. A call comes whole, once it has closed. After the
  // `last` text nothing is held back.
  void Push(std::string_view text, bool last, ReplyParts& parts);

 private:
  enum class State : uint8_t { kStart, kReasoning, kContent, kCall };

  // Each takes from the front of `text`, and returns whether the state has changed.
  bool ReadStart(std::string_view& text, bool last);
  bool ReadReasoning(std::string_view& text, bool last, ReplyParts& parts);
  bool ReadContent(std::string_view& text, bool last, ReplyParts& parts);
  bool ReadCall(std::string_view& text, bool last, ReplyParts& parts);

  // Writes the text before `tag`, and returns whether the tag has come.
  bool WriteUntil(std::string_view tag, std::string_view& text, bool last, std::string& to);
  void Write(std::string_view text, std::string& to);
  bool EnterAfterTag(State state);

  const ReplySyntax& syntax_;
  State state_ = State::kContent;
  std::string held_;     // the start of a tag, or a call so far
  size_t searched_ = 0;  // bytes of that call in which its end cannot begin
  size_t newlines_ = 0;  // which wait for text that is no tag
  bool after_tag_ = false;
  // Each </tool_call> that ends no call costs a pass over the call, so their number is limited.
  int attempts_left_ = 256;
};

}  // namespace lockstep::http::chat
