#include "kernels/cuda/kernel_profile.h"

#include <utility>

namespace lockstep::cuda {

void KernelProfile::Time(const char* name, const std::function<void()>& launch) {
  pending_.emplace_back(name + std::exchange(detail_, ""), gpu_.Bracket(launch));
}

void KernelProfile::Collect() { Add(std::exchange(pending_, {})); }

std::function<void()> KernelProfile::Record(const std::function<std::function<void()>()>& record) {
  Collect();
  std::function<void()> graph = record();
  Timed kernels = std::exchange(pending_, {});
  if (!graph) return nullptr;
  return [this, kernels = std::move(kernels), graph = std::move(graph)] {
    graph();
    Add(kernels);
  };
}

KernelTimes KernelProfile::Totals() const {
  const MutexLock lock(mutex_);
  return totals_;
}

void KernelProfile::Add(const Timed& kernels) {
  for (const auto& [name, stopwatch] : kernels) {
    const double seconds = stopwatch();
    const MutexLock lock(mutex_);
    KernelTime& total = totals_[name];
    ++total.launches;
    total.seconds += seconds;
  }
}

}  // namespace lockstep::cuda
