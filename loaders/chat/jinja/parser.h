// Jinja's statements.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "loaders/chat/jinja/syntax.h"

namespace lockstep::jinja {

// An error starts with the line.
absl::StatusOr<Body> ParseTemplate(std::string_view source);

}  // namespace lockstep::jinja
