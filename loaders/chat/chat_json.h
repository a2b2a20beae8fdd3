// JSON as Python's json.loads reads it, for values that a chat template may print.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// Any JSON value, in linear time. Keys keep their order, and a repeated key takes its last value.
// An integer beyond 64 bits, which nlohmann would round, becomes a binary value that holds its
// digits, and ChatTemplate::Render takes it for that integer.
absl::StatusOr<nlohmann::ordered_json> ParseChatJson(std::string_view text);

}  // namespace lockstep
