#include "loaders/chat/media.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "base/status.h"

namespace lockstep {

// Qwen3.5's template goes by a part's keys as well as by its type.
absl::Status RefuseMedia(const std::string& place, const nlohmann::ordered_json& part) {
  for (const char* kind :
       {"image", "image_url", "video", "video_url", "audio", "audio_url", "input_audio"}) {
    if (part.contains(kind) || (part.contains("type") && part["type"] == kind)) {
      return Invalid(R"(%s is a part of the kind "%s"; only text is implemented)", place, kind);
    }
  }
  return absl::OkStatus();
}

absl::Status RefuseMediaInMessages(const nlohmann::ordered_json& messages) {
  for (size_t i = 0; messages.is_array() && i < messages.size(); ++i) {
    if (!messages[i].contains("content")) continue;
    const nlohmann::ordered_json& parts = messages[i]["content"];
    for (size_t j = 0; parts.is_array() && j < parts.size(); ++j) {
      LS_RETURN_IF_ERROR(RefuseMedia(absl::StrFormat("messages[%d].content[%d]", i, j), parts[j]));
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
