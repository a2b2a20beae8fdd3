// --speculative-config, in vLLM's spelling.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/executor/speculation_options.h"

namespace lockstep {

// An error names the flag, the key, its value and the way out.
absl::StatusOr<SpeculationOptions> ParseSpeculativeConfig(std::string_view json);

// The flag's value with every default resolved, or "none".
std::string DescribeSpeculation(const SpeculationOptions& options);

// As the key "method" spells it.
const char* NameOf(SpeculationOptions::Method method);

}  // namespace lockstep
