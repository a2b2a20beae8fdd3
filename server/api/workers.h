#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace lockstep {

// A few threads for work that would hold up gRPC's threads or the engine's.
class Workers {
 public:
  Workers();
  ~Workers();  // It finishes what has been handed to it.

  // Work on few `bytes` runs at once, on the calling thread.
  void Run(size_t bytes, std::function<void()> work);
  // For the engine thread, since sending even a token costs a system call. Work on few `bytes` has
  // a thread of its own, so it never waits for large work.
  void HandOff(size_t bytes, std::function<void()> work);

 private:
  struct Pools;
  std::unique_ptr<Pools> pools_;
};

}  // namespace lockstep
