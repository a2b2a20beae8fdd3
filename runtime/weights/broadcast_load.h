// Writes a trainer's broadcasts where they arrive, on the device.
#pragma once

#include "runtime/weights/broadcast_source.h"
#include "runtime/weights/device_loader.h"

namespace lockstep {

// As Load, which it falls back on if memory is short. It waits twice for each batch: for the
// broadcasts, and for their digests. A batch is written only if all that it completes is finite.
absl::Status LoadBroadcast(BroadcastSource& source, const LoadPlan& plan, DeviceLoader& loader);

}  // namespace lockstep
