// A digest on the device is of what a copy reads, so it would not show a copy that went wrong.
#pragma once

#include "kernels/device.h"
#include "kernels/weight_copier.h"
#include "kernels/weight_packer.h"

namespace lockstep {

// Whether the copier gives the host's weights and digests, for a small slot of each form. It fails
// if there is no memory to try, or the device fails.
absl::StatusOr<bool> CopierEqualsHost(Device& device, WeightPacker& packer, WeightCopier& copier);

}  // namespace lockstep
