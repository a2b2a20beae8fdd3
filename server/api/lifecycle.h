#pragma once

#include <atomic>
#include <functional>
#include <map>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "runtime/control/controller.h"

namespace lockstep {

namespace v1 {
class ServerInfo;
}

// Where the daemon is in its life. The ports open before the model has loaded, and both front ends
// ask this what to answer. Thread-safe.
class Lifecycle {
 public:
  enum class Phase : uint8_t { kLoading, kServing, kDraining, kStopped };

  // The three must outlive the front ends.
  void Serve(Engine& engine, Controller& controller, const v1::ServerInfo& info) {
    engine_ = &engine;
    controller_ = &controller;
    info_ = &info;
    Enter(Phase::kServing);
  }

  void Enter(Phase phase) {
    phase_ = phase;
    Announce();
  }

  // The health may have changed.
  void Announce() {
    const MutexLock lock(mutex_);
    for (const auto& [key, on_change] : watchers_) on_change();
  }

  Phase phase() const { return phase_; }

  // OK if requests are being accepted.
  absl::Status Health() const {
    const Phase phase = phase_;
    if (phase == Phase::kServing) return controller_->Health();
    return absl::UnavailableError(phase == Phase::kLoading ? "loading" : "draining");
  }

  absl::StatusOr<Engine*> engine() const {
    if (phase_ == Phase::kLoading) return absl::UnavailableError("the model is still loading");
    if (engine_ == nullptr) return absl::UnavailableError("the daemon could not start");
    return engine_;
  }
  // These two require an engine.
  Controller& controller() const { return *controller_; }
  const v1::ServerInfo& info() const { return *info_; }

  // `on_change` may read the phase and the health. It is not running once Unwatch has returned.
  void Watch(const void* key, std::function<void()> on_change) {
    const MutexLock lock(mutex_);
    watchers_[key] = std::move(on_change);
  }
  void Unwatch(const void* key) {
    const MutexLock lock(mutex_);
    watchers_.erase(key);
  }

 private:
  std::atomic<Phase> phase_ = Phase::kLoading;
  // Written before the phase that reveals them.
  Engine* engine_ = nullptr;
  Controller* controller_ = nullptr;
  const v1::ServerInfo* info_ = nullptr;
  Mutex mutex_;
  std::map<const void*, std::function<void()>> watchers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
