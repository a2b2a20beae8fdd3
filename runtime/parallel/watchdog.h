#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "base/mutex.h"

namespace lockstep {

// Bounds waits that nothing can interrupt, such as those for a GPU whose peer has stalled, or for
// a file server.
class Watchdog {
 public:
  // `on_stall` is called at most once, on a thread of the watchdog's.
  explicit Watchdog(std::function<void()> on_stall)
      : thread_([this, on_stall = std::move(on_stall)](const std::stop_token& stop) {
          while (SleepUnlessStopped(stop, std::chrono::milliseconds(250))) {
            if (Clock::now() > deadline_.load()) return on_stall();
          }
        }) {}

  // The result must be gone within `limit`. One may live at a time.
  [[nodiscard]] auto Watch(std::chrono::seconds limit) {
    Restart(limit);
    return absl::Cleanup([this] { deadline_ = Clock::time_point::max(); });
  }
  // While one lives.
  void Restart(std::chrono::seconds limit) { deadline_ = Clock::now() + limit; }

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::jthread thread_;
};

}  // namespace lockstep
