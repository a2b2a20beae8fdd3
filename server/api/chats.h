// The Chat message of the API.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lockstep/v1/inference.pb.h"

namespace lockstep {

class ChatTemplate;

// An empty text is null. An error starts with `name`.
absl::StatusOr<nlohmann::ordered_json> ParseChatField(const char* name, std::string_view text);

// With the chat's own template if it has one, and otherwise with `served`. Even a short chat may
// take seconds.
absl::StatusOr<std::string> RenderChat(const v1::Chat& proto, const ChatTemplate& served);

}  // namespace lockstep
