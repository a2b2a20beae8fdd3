// A CUDA GPU in software, which runs the real kernels and the backend's real host code.
//
// It is built to make faults show: work runs as late as the stream allows, device memory is out of
// the host's reach, and whatever has not been written is NaN. docs/cuda.md has the whole list.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/gpu.h"
#include "kernels/reference/tensor_core.h"

namespace lockstep::emulator {

// Of the blocks in a grid, the warps in a block, and the lanes in a warp.
enum class Order : uint8_t { kForward, kBackward, kRandom };

enum class CopyTiming : uint8_t {
  kLate,   // cp.async poisons its destination, and lands at the wait: exposes a missing wait
  kEager,  // it lands at once: exposes a buffer that is reused too early
};

// A call in a kernel's source.
struct Site {
  std::string_view file;
  int line = 0;

  auto operator<=>(const Site&) const = default;
};

// What has run.
struct Trace {
  std::set<std::string> kernels;
  std::set<Site> barriers;                      // __syncthreads
  std::set<Site> copy_waits;                    // WaitForCopies
  std::set<Site> hopper_waits;                  // the waits and fences of hopper_ptx.cuh
  std::map<std::string, int64_t> copied_bytes;  // that cp.async and TMA read, by kernel
  int64_t prefetched_bytes = 0;
  int64_t overlaps = 0;     // kernels that might start before the one ahead of them had ended
  int64_t launches = 0;     // of single kernels, by the host
  std::vector<int> graphs;  // the kernels in each
  int64_t replays = 0;
  int64_t waits = 0;  // by the host, for work that it had not waited for before
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
  std::vector<int> library_rows;  // of each GEMM that the library computed
};

// How a stand-in for an algorithm of cuBLASLt adds up one output of a GEMM with that many rows.
using LibraryDot =
    std::function<float(const uint16_t* x, const uint16_t* weight, const cuda::LibraryShape&)>;

// One that keeps our order on Hopper.
inline float OrderedDot(const uint16_t* x, const uint16_t* weight,
                        const cuda::LibraryShape& shape) {
  return reference::kHopperTensorCore.Dot(x, weight, shape.inputs, 0);
}

// One that does not. Only the last step is apart, so that in bf16 nearly every result is ours.
inline float SplitKDot(const uint16_t* x, const uint16_t* weight, const cuda::LibraryShape& shape) {
  const int first = shape.inputs - 16;
  return reference::kHopperTensorCore.Dot(x, weight, first, 0) +
         reference::kHopperTensorCore.Dot(x + first, weight + first, 16, 0);
}

struct Options {
  Order order = Order::kRandom;
  uint64_t seed = 1;
  CopyTiming copies = CopyTiming::kLate;
  reference::TensorCore tensor_core = reference::kHopperTensorCore;
  cuda::DeviceInfo gpu = {.name = "emulated GPU",
                          .major = 9,
                          .multiprocessors = 4,
                          .memory = 1 << 30,
                          .l2_bytes = 1 << 20};
  bool built_for_sm90a = true;  // matters at compute capability 9.0 alone
  // A barrier or a wait that does nothing, as if it had been deleted.
  std::optional<Site> dropped;
  // The stream is a trainer's, whose tensors are in host memory and who never waits for us. So any
  // address is valid, and kernels run at once.
  bool lent = false;
  std::vector<LibraryDot> library;  // empty: there is none. A null algorithm refuses to run.
  bool room_for_graphs = true;
  // The false clock: the seconds that a launch of that kernel and grid takes. The library's kernels
  // are "library0" and so on. Null: all take the same.
  std::function<double(std::string_view kernel, const cuda::LaunchShape& shape)> clock;
  // Planted faults, in the kernels whose names start like this unless it is empty. The first kind
  // do nothing. The second do not wait: if they overlap, they run before the kernel ahead of them.
  std::string idle_kernels;
  std::string hasty_kernels;
  Trace* trace = nullptr;  // if set, it must outlive the device
};

// A kernel's fault is the device's failure, except that a stray or misaligned load or store kills
// the process by a signal. CUDA_EMULATOR_FAULT in the environment overrides `idle_kernels`.
std::unique_ptr<cuda::Gpu> MakeDevice(const Options& options);

}  // namespace lockstep::emulator
