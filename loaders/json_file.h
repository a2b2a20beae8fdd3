// Strict JSON in UTF-8. A byte-order mark and CRLF line ends change nothing. A key that is given
// twice with different values is an error, because readers disagree on which one counts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "absl/status/statusor.h"
#include "loaders/json_syntax.h"

namespace lockstep {

inline constexpr int64_t kMaxJsonBytes = 100'000'000;

// Reads a file that holds one JSON object. Every error starts with the path; a missing file is
// NOT_FOUND.
absl::StatusOr<nlohmann::json> ReadJsonFile(const std::filesystem::path& path);

// The same for text in memory, whose size the caller has limited.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text);

}  // namespace lockstep
