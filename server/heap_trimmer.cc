#include "server/heap_trimmer.h"

#include <malloc.h>

#include <chrono>

#include "base/mutex.h"

namespace lockstep {

HeapTrimmer::HeapTrimmer() {
  // The buffers that steps and updates use over and over are smaller, and so stay in the arenas.
  constexpr int kLargeBytes = 4 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargeBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargeBytes);
  thread_ = std::jthread([](const std::stop_token& stop) {
    while (SleepUnlessStopped(stop, std::chrono::seconds(1))) malloc_trim(0);
  });
}

}  // namespace lockstep
