// A host's own copy of the weights, which follows the versions that a trainer publishes.
#pragma once

#include <filesystem>
#include <functional>

#include "absl/status/status.h"

namespace lockstep {

struct PublishedWeights {
  std::filesystem::path base;    // version 0
  std::filesystem::path source;  // has weight_v000001 and so on, each a checkpoint or a delta
  int64_t version = 0;
};

// Makes `folder` a checkpoint of that version. The folder must be new, empty, or from an earlier
// pull. Processes that share it take turns, and the first does the work. While it is being changed,
// and after a failure in mid-change, it does not open as a checkpoint; the next pull starts over.
// An error from `go_on`, which any thread may call, stops the pull.
absl::Status PullCheckpoint(const PublishedWeights& weights, const std::filesystem::path& folder,
                            const std::function<absl::Status()>& go_on);

}  // namespace lockstep
