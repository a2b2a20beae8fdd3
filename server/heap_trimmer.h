#pragma once

#include <thread>

namespace lockstep {

// Makes glibc give back what a large request has freed. By default it keeps up to 64 MiB at the end
// of each thread's arena, and any amount before that.
class HeapTrimmer {
 public:
  HeapTrimmer();

 private:
  std::jthread thread_;
};

}  // namespace lockstep
