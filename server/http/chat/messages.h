// OpenAI's messages, put the way that a chat template expects them.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "absl/status/status.h"
#include "loaders/chat/chat_template.h"

namespace lockstep::http::chat {

//  - Null members are dropped, and missing content is "".
//  - Parts of text are joined by newlines, unless the template takes them. Others are refused.
//  - A tool call's arguments become an object, unless the template takes their text.
//  - Reasoning stands under both `reasoning` and `reasoning_content`.
//  - The role `developer` becomes `system`, unless the template knows it.
absl::Status AdaptMessages(const ChatTemplate& chat_template, nlohmann::ordered_json& messages);

}  // namespace lockstep::http::chat
