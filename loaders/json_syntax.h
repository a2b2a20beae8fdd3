// JSON's grammar (RFC 8259), checked in constant memory. nlohmann's parser quotes all that it has
// read since the last string or number in its errors, which can take 40 times the input.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

inline constexpr int kMaxJsonDepth = 64;

// The one object that `text` holds, without a byte-order mark or space around it. An error gives
// the line and the column, and names the slips that other languages invite, such as a comment.
absl::StatusOr<std::string_view> CheckJsonObject(std::string_view text);

// The same for a value of any type.
absl::StatusOr<std::string_view> CheckJsonValue(std::string_view text);

}  // namespace lockstep
