#include "kernels/cuda/stream.h"

#include "kernels/cuda/kernel_profile.h"

namespace lockstep::cuda {

void Stream::Queue(const char* name, const std::function<void()>& launch) {
  if (profile_ == nullptr) return launch();
  profile_->Time(name, launch);
}

void Stream::Launch(const KernelCall& call, const LaunchShape& shape) {
  if (shape.blocks == 0 || shape.blocks_y == 0) return;
  // The limit is the kernel's and not the stream's. Asking for less would lower it for others.
  if (shape.shared_bytes > kDefaultSharedBytes && allowed_.insert(call.kernel).second) {
    const bool portable = shape.shared_bytes <= kPortableSharedBytes;
    gpu_.AllowSharedMemory(call, portable ? kPortableSharedBytes : kHopperSharedBytes);
  }
  if (profile_ == nullptr) return gpu_.Launch(call, shape);
  profile_->Time(call.name, [&] { gpu_.Launch(call, shape); });
}

}  // namespace lockstep::cuda
