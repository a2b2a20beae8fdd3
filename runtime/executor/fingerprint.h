// What tells a served model's function from another's.
#pragma once

#include <filesystem>
#include <string>

#include "runtime/executor/model.h"

namespace lockstep {

// The hash of DescribeNumerics' text, in 32 hexadecimal digits.
std::string NumericsFingerprint(const ModelConfig& config, Precision precision);

// For an update: fails if the folder has a config.json that describes another function.
absl::Status CheckFolderConfig(const Model& model, const std::filesystem::path& folder);

}  // namespace lockstep
