// gpt-oss's template takes less than OpenAI's API allows, and passes over the rest in silence.
#pragma once

#include "absl/status/status.h"
#include "loaders/chat/chat_template.h"

namespace lockstep::http::chat {

// For a chat whose messages have been through AdaptMessages.
//  - The system and developer messages that open the chat become one. A later one is refused.
//  - Reasoning becomes `thinking`. Beside a call, the content joins it.
//  - A message with several calls becomes one for each, and each is followed by its result.
//  - A tool without a description gets an empty one.
//  - `reasoning_effort` must be a level that the model knows.
absl::Status AdaptToHarmony(Chat& chat);

}  // namespace lockstep::http::chat
