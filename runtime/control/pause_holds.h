// Who has paused the engine. It runs freely only while nobody has. Single-threaded.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

class PauseHolds {
 public:
  struct Hold {
    int64_t serial = 0;  // tells it from an earlier hold under the same name
    bool stops = false;  // otherwise the requests in flight may finish
  };

  // Gives the holder a hold if it has none, and returns its serial. A hold that stops the engine
  // does so until it is released, since callers may share a name.
  absl::StatusOr<int64_t> Take(const std::string& holder, bool stops);
  // False if it had none.
  bool Release(const std::string& holder) { return holds_.erase(holder) > 0; }

  // Null if that hold has been released.
  const Hold* Find(const std::string& holder, int64_t serial) const;
  bool empty() const { return holds_.empty(); }
  bool any_stops() const;
  std::vector<std::string> holders() const;

 private:
  std::map<std::string, Hold> holds_;
  int64_t last_serial_ = 0;
};

}  // namespace lockstep
