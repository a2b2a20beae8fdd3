// Which layouts of ranks a model can have.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/parallel/layout.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// A refusal names the sizes that work.
absl::Status CheckLayout(const ModelSpec& spec, const ParallelLayout& layout);

// The layouts of that many ranks that the model can have, and that suit hosts of eight GPUs.
std::vector<ParallelLayout> UsualLayouts(const ModelSpec& spec, int ranks);

// The flags that give it.
std::string FlagsOf(const ParallelLayout& layout);

}  // namespace lockstep
