// Where transformers finds a model's chat templates.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

inline constexpr char kDefaultTemplate[] = "default";
inline constexpr char kToolUseTemplate[] = "tool_use";

struct TemplateFile {
  std::string origin;  // for messages
  std::string source;
};

// Drops a byte-order mark.
absl::StatusOr<TemplateFile> ReadTemplateFile(const std::filesystem::path& path);

// By name. They are chat_template.jinja and the files in additional_chat_templates/ or, if there
// are none, tokenizer_config.json's chat_template.
absl::StatusOr<std::map<std::string, TemplateFile>> ReadTemplateFiles(
    const std::filesystem::path& folder);

}  // namespace lockstep
