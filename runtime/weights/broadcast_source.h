// The tensors of an update that a trainer broadcasts over NCCL.
#pragma once

#include "kernels/collectives.h"
#include "kernels/device.h"
#include "loaders/tensor_source.h"

namespace lockstep {

// The tensors' `file_offset`s give their order, and follow one another with no gaps. With
// `packed_bytes` 0 each is one broadcast: BF16, F16 and F32 in their own type, and the others as
// bytes. Otherwise their bytes are joined, and a broadcast ends with the tensor that takes it past
// that size, as in vLLM.
//
// Finish receives whatever has not been read, so that the trainer's calls all return. It fails only
// if the group is of no further use. The references must outlive the source.
absl::StatusOr<std::unique_ptr<TensorSource>> OpenBroadcast(Device& device, NcclGroup& trainer,
                                                            const TensorMap& tensors,
                                                            int64_t packed_bytes);

}  // namespace lockstep
