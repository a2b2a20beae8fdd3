#include "kernels/host_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/status.h"

namespace lockstep {

absl::StatusOr<Buffer> HostDevice::Allocate(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot allocate %d bytes of host memory: %s", bytes, strerror(errno)));
  }
  // Streaming weights through small pages costs a TLB miss every 4 KB. This is only a hint.
  madvise(data, bytes, MADV_HUGEPAGE);
  return Buffer(data, [bytes](void* mapped) { munmap(mapped, bytes); });
}

void HostDevice::Upload(void* device, const void* host, size_t bytes) {
  if (bytes > 0) std::memcpy(device, host, bytes);
}

void HostDevice::Download(void* host, const void* device, size_t bytes) {
  if (bytes > 0) std::memcpy(host, device, bytes);
}

}  // namespace lockstep
