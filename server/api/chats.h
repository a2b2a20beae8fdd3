// The Chat message of the API.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/inference.pb.h"

namespace lockstep {

class ChatTemplate;

// With the chat's own template if it has one, and otherwise with `served`. Even a short chat may
// take seconds.
absl::StatusOr<std::string> RenderChat(const v1::Chat& proto, const ChatTemplate& served);

}  // namespace lockstep
