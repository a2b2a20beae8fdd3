// From config.json to a checked ModelSpec, through the model's family.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loaders/config.h"
#include "loaders/tokenizer/registered_class.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// Of every family, with commas and spaces between them.
std::string ModelTypes();
bool HasFamily(std::string_view model_type);

absl::StatusOr<ModelSpec> ParseModelSpec(const Config& json);

// Reads config.json, and the end-of-sequence ids of generation_config.json if there is one.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder);

// Family::tokenizer, or none for a model that is not served.
RegisteredClass TokenizerClassOf(const std::string& model_type);

}  // namespace lockstep
