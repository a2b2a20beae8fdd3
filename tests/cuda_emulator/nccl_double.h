// A stand-in for the NCCL calls that the backend makes, between emulated GPUs in any processes of
// one host. Where NCCL would hang or give wrong data, it fails: two ranks that differ in an
// operation's kind, type, count or capture, and a buffer that is not the GPU's.
#pragma once

#include <functional>

#include "kernels/cuda/nccl_api.h"

namespace lockstep::emulator {

// What the double takes for a cudaStream_t.
class NcclStream {
 public:
  virtual ~NcclStream() = default;

  // `work` moves data, and would wait for a peer while `stalled` holds. Without that it is an
  // exchange, which runs at once, as the peers' GPUs are waiting for it.
  virtual void Communicate(std::function<void()> work, std::function<bool()> stalled) = 0;
  virtual bool Owns(const void* data, size_t bytes) const = 0;
  // Counts the GPU's captures from 1, and is 0 outside one.
  virtual int capture() const = 0;
};

const cuda::nccl::Library& NcclDouble();

}  // namespace lockstep::emulator
