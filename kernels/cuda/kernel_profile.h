#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "kernels/cuda/gpu.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// Adds up the device's time in each kernel, by its name, in graphs too. The GPU must outlive it.
// Any thread may call Totals, and one at a time the rest.
class KernelProfile {
 public:
  explicit KernelProfile(Gpu& gpu) : gpu_(gpu) {}

  // The next kernel's name is followed by this.
  void DescribeNext(const std::string& detail) { detail_ = " " + detail; }
  // Calls `launch`, which queues one kernel.
  void Time(const char* name, const std::function<void()>& launch);
  // Waits for the kernels that have been timed, and adds them to the totals.
  void Collect();
  // Calls `record`, which returns a graph or null. A replay of the result waits for its kernels,
  // since the next replay reuses their stopwatches.
  std::function<void()> Record(const std::function<std::function<void()>()>& record);

  KernelTimes Totals() const;

 private:
  using Timed = std::vector<std::pair<std::string, Stopwatch>>;

  void Add(const Timed& kernels);

  Gpu& gpu_;
  std::string detail_;
  Timed pending_;
  mutable Mutex mutex_;
  KernelTimes totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep::cuda
