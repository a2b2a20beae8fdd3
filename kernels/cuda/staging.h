#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/gpu.h"

namespace lockstep::cuda {

// Copies between pageable and device memory through a ring of pinned segments. The host waits only
// when it comes round to a segment that the GPU has not finished with.
class Staging {
 public:
  static constexpr size_t kSegmentBytes = 2 << 20;
  static constexpr size_t kBytes = Gpu::kEvents * kSegmentBytes;

  // `pinned` holds kBytes. It and the GPU must outlive this, which takes all of their events.
  Staging(Gpu& gpu, void* pinned) : gpu_(gpu), pinned_(static_cast<char*>(pinned)) {}

  // `host` may be reused as soon as this returns.
  void Upload(void* device, const void* host, size_t bytes);
  // `host` is filled by DeliverAll, or by Await for a later mark.
  void Download(void* host, const void* device, size_t bytes);
  // Await waits for all the work that was queued before the mark.
  uint64_t Mark();
  void Await(uint64_t mark);
  // Requires that the GPU has finished all work.
  void DeliverAll();

 private:
  struct Delivery {
    void* host;
    std::span<const char> staged;
  };

  // Room for the first bytes of a copy: at least one, and all of them if they fit the segment.
  std::span<char> Take(size_t bytes);
  void Deliver(uint64_t segment);

  Gpu& gpu_;
  char* pinned_;
  // Segments are numbered on and on. Those from the first of these to the second are in use.
  uint64_t oldest_ = 0;
  uint64_t current_ = 0;
  size_t used_ = 0;  // of the current one
  std::array<std::vector<Delivery>, Gpu::kEvents> deliveries_;
};

}  // namespace lockstep::cuda
