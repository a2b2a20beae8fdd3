#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"

namespace lockstep {

// This host's further ranks, as child processes. None outlives this process, however it ends.
class LocalRanks {
 public:
  // `on_failure` is called on some thread for each that ends with a status other than 0.
  explicit LocalRanks(std::function<void(const absl::Status&)> on_failure)
      : on_failure_(std::move(on_failure)) {}
  ~LocalRanks() { End(); }

  // Runs this program again. Only the main thread may call it.
  absl::Status Start(int rank, std::vector<std::string> arguments);
  // Gives them that long to end, and kills the rest. Any thread may call it.
  void End(std::chrono::seconds grace = {});

 private:
  struct Child {
    pid_t pid;
    std::future<void> ended;
  };

  const std::function<void(const absl::Status&)> on_failure_;
  Mutex mutex_;
  std::vector<Child> children_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
