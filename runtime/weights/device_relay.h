// Passes slots from rank 0's GPU to the other ranks' GPUs. Each gets the rows that it needs, as
// they are given, and converts them itself. Rank 0 keeps the digests.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "kernels/collectives.h"
#include "runtime/parallel/group.h"
#include "runtime/weights/device_loader.h"

namespace lockstep {

// On rank 0. False if another rank has no loader or no memory for a window. Nothing has then been
// written. If there are no reads, the pointers may be null.
absl::StatusOr<bool> RelayOnDevice(Group& group, Collectives* collectives,
                                   const DeviceLoader* loader, std::span<const ResidentRead> reads);

// On the others. It asks for the loader only if there are reads.
absl::Status LoadRelayedOnDevice(Group& group, Collectives* collectives,
                                 const std::function<std::optional<DeviceLoader>()>& make_loader);

}  // namespace lockstep
