// Finding the variables that were meant for a program, and that it would not read.
#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Whether Kubernetes or Docker set it to tell where a service is, as they set LOCKSTEP_PORT to
// tcp://ADDRESS if a service is called lockstep.
bool IsServiceLink(std::string_view name, std::string_view value);

// Looks through the environment for names outside `known`. It fails at one that is a slip of the
// finger away from a known name, or that has our prefix and speaks of a key, of TLS or of one of
// `grave_words`: to go on without that setting would be unsafe, or give other results. Returns the
// other names with our prefix. No value is shown, since it may be a key.
absl::StatusOr<std::vector<std::string>> CheckVariables(
    const std::set<std::string>& known, std::span<const std::string_view> grave_words = {});

}  // namespace lockstep
