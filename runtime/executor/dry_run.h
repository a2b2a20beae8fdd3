// What --dry-run prints.
#pragma once

#include <ostream>

#include "runtime/executor/footprint.h"
#include "runtime/executor/model_files.h"

namespace lockstep {

// An index whose shards have not been downloaded does not count.
bool HasWeights(const std::filesystem::path& folder);

// Writes the tensors that the model takes and the memory that a rank needs, and which layouts fit a
// GPU of a given size. Then, if there is a checkpoint, it fails where loading would before it read
// a weight.
absl::Status ReportDryRun(const ModelFiles& files, const ModelOptions& options,
                          const Deployment& deployment, Backend& backend, std::ostream& out);

}  // namespace lockstep
