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
  // Sees the folder of each published version that the pull relies on, before anything changes.
  std::function<absl::Status(const std::filesystem::path&)> check = [](const auto&) {
    return absl::OkStatus();
  };
};

// An error from it stops a wait or a pull.
using GoOn = std::function<absl::Status()>;

// Fails unless `folder` is new, empty, or from an earlier pull.
absl::Status CheckPullFolder(const std::filesystem::path& folder);

// Makes `folder` a checkpoint of that version. Processes that share it take turns, and the first
// does the work. A pull that stops between deltas keeps the version that it has reached. After a
// failure in mid-change the folder does not open as a checkpoint, and the next pull starts over.
absl::Status PullCheckpoint(const PublishedWeights& weights, const std::filesystem::path& folder,
                            const GoOn& go_on);

// Calls `read` while no process is pulling into `folder`, which may be any path.
absl::Status BetweenPulls(const std::filesystem::path& folder, const GoOn& go_on,
                          const std::function<absl::Status()>& read);

}  // namespace lockstep
