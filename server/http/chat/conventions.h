// What a chat template expects of messages, and how its model writes a reply. Templates declare
// none of this, so it is found by rendering small chats.
#pragma once

#include <optional>

#include "loaders/chat/chat_template.h"
#include "server/http/chat/tool_call.h"

namespace lockstep::http::chat {

struct CallConventions {
  bool arguments_as_text = false;  // DeepSeek-V3 joins them to its other text.
  bool null_content = false;       // DeepSeek-R1 drops a call that has any content, even "".
  // The format in which the call can be read back, if there is one.
  std::optional<ToolCallFormat> format;
};

CallConventions ProbeCalls(const ChatTemplate& chat_template);
// Whether content may be a list of parts.
bool TakesParts(const ChatTemplate& chat_template);
bool KnowsDeveloperRole(const ChatTemplate& chat_template);
bool KnowsReasoning(const ChatTemplate& chat_template);
// Whether it writes messages in channels, as gpt-oss's does.
bool WritesHarmony(const ChatTemplate& chat_template);

}  // namespace lockstep::http::chat
