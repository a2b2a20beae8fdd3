// An update that lies in rank 0's GPU memory from its start to its end, as one by CUDA IPC does.
#pragma once

#include <optional>
#include <vector>

#include "kernels/collectives.h"
#include "runtime/parallel/group.h"
#include "runtime/weights/device_loader.h"

namespace lockstep {

// Whether any of its tensors has a DeviceAddress.
bool IsOnDevice(const TensorSource& source);

// As CompareRanges, for two ranges of that source.
std::optional<absl::StatusOr<bool>> CompareOnDevice(const TensorSource& source,
                                                    DeviceLoader& loader, const LoadPlan::Range& a,
                                                    const LoadPlan::Range& b);

// The part of a plan that the device reads. It reads it three times: to check it, to write it, and
// to see that it has not changed. The host scans and loads the rest of the plan.
class ResidentUpdate {
 public:
  // Takes its reads out of `plan`: none, if the loader is null. The arguments must outlive it.
  ResidentUpdate(const TensorSource& source, LoadPlan& plan, DeviceLoader* loader);

  // Beside Scan.
  absl::Status Check();
  // Before LoadAndRelay, while the other ranks are in LoadRelayedOnDevice. If they cannot take the
  // reads, it puts those back into the plan.
  absl::Status Write(Group& group, Collectives* collectives);
  // After LoadAndRelay.
  absl::Status Confirm();

 private:
  const TensorSource& source_;
  LoadPlan& plan_;
  DeviceLoader* const loader_;
  std::vector<ResidentRead> reads_;
  std::vector<MatrixDigest> digests_;  // Check's
};

}  // namespace lockstep
