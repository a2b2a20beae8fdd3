// The tensors of an update that a trainer broadcasts over NCCL.
#pragma once

#include "kernels/collectives.h"
#include "kernels/device.h"
#include "loaders/tensor_source.h"

namespace lockstep {

// Which bytes share a broadcast. Broadcast in control.proto defines the layouts.
struct Packing {
  static constexpr int64_t kAlignment = 16;  // of split tensors

  int64_t bytes = 0;  // 0: each tensor is one broadcast
  bool splits_tensors = false;
};

// The tensors' `file_offset`s give their order, and follow one another with no gaps.
//
// Finish receives whatever has not been read, so that the trainer's calls all return. It fails only
// if the group is of no further use. The references must outlive the source.
absl::StatusOr<std::unique_ptr<TensorSource>> OpenBroadcast(Device& device, NcclGroup& trainer,
                                                            TensorMap tensors, Packing packing);

}  // namespace lockstep
