// A multimodal model's template writes a placeholder for an image, and the daemon has nothing to
// put in its place.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/status/status.h"

namespace lockstep {

// Fails if a part of a message's content is an image, a video or audio. `place` is its path.
absl::Status RefuseMedia(const std::string& place, const nlohmann::ordered_json& part);
// The same for all parts of all messages. It passes over whatever has another shape.
absl::Status RefuseMediaInMessages(const nlohmann::ordered_json& messages);

}  // namespace lockstep
