// All that the backend asks of the CUDA runtime: one GPU and one stream on it.
//
// cudart_gpu.cc, cublaslt.cc and nccl_api.cc are the real thing. The emulator replaces them and
// the two headers of inline PTX alone.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/nccl_api.h"

namespace lockstep::cuda {

// A kernel may use this much shared memory without asking.
inline constexpr size_t kDefaultSharedBytes = 48 << 10;
// What it may ask for on every GPU from compute capability 8.0 on.
inline constexpr size_t kPortableSharedBytes = 99 << 10;
// What it may ask for at compute capability 9.0.
inline constexpr size_t kHopperSharedBytes = 227 << 10;

struct DeviceInfo {
  std::string name;
  int major = 0;  // compute capability
  int minor = 0;
  int multiprocessors = 0;
  size_t memory = 0;
  int64_t l2_bytes = 0;
  std::string software;   // the driver's and the runtime's versions, for people; may be empty
  bool emulated = false;  // so its times are not measurements
};

struct LaunchShape {
  int blocks = 0;  // gridDim.x
  int blocks_y = 1;
  int threads = 0;
  size_t shared_bytes = 0;
  // Its blocks are few and each can keep an SM busy, so it must not start early: they would crowd
  // into the SMs that the kernel before leaves first.
  bool spreads = false;
};

// Every kernel takes one struct, by value.
struct KernelCall {
  const char* name = nullptr;  // for errors
  void (*kernel)() = nullptr;
  const void* params = nullptr;
  size_t params_bytes = 0;
  // Calls `kernel` by its true type, for a GPU whose kernels are host functions.
  void (*invoke)(void (*kernel)(), const void* params) = nullptr;
  // Programmatic dependent launch: it may start while the kernel ahead of it is still running.
  bool overlaps = false;
};

// Row-major bf16 matrices, which TMA copies in boxes. In shared memory the 16-byte chunks of a
// box's row are permuted by the low bits of their 128-byte line's number.
struct BoxedMatrices {
  const void* data = nullptr;  // it and every row are aligned to 16 bytes
  int matrices = 1;
  int rows = 0;
  int cols = 0;
  int64_t row_stride = 0;     // in elements
  int64_t matrix_stride = 0;  // unused if there is one
  int box_rows = 0;
  int box_cols = 0;  // 16, 32 or 64
};

// BoxedMatrices as TMA reads them: a CUtensorMap.
struct alignas(64) TensorMap {
  std::byte opaque[128];
};

inline constexpr size_t kIpcHandleBytes = 64;

// An allocation that two processes share.
struct IpcMemory {
  std::string error;  // empty on success
  std::string handle;
  void* base = nullptr;
  size_t bytes = 0;
};

// out[rows, outputs] = x[rows, inputs] weight[outputs, inputs]^T, all dense and bf16.
struct LibraryShape {
  int rows = 0;
  int outputs = 0;
  int inputs = 0;

  auto operator<=>(const LibraryShape&) const = default;
};

// Queues one fixed algorithm of cuBLASLt for one shape. False if the library refuses.
using LibraryKernel = std::function<bool(const void* x, const void* weight, void* out)>;

// Device memory that a LibraryKernel may use while it runs, and keeps alive. It may be empty.
struct LibraryWorkspace {
  std::shared_ptr<void> data;
  size_t bytes = 0;
};

struct LibraryOffer {
  static constexpr size_t kAlignment = 256;  // of the three pointers, and of the workspace

  static constexpr size_t Aligned(size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  std::string error;                   // why there is no library; empty if there is
  std::vector<LibraryKernel> kernels;  // the fastest first, by the library's estimate
};

// Waits for the latest run of some work, and returns the seconds that the GPU took for it.
using Stopwatch = std::function<double()>;

// One thread at a time may use a GPU. Work is queued in order, and runs perhaps much later.
// The first failure is kept for Synchronize to report.
class Gpu {
 public:
  static constexpr int kEvents = 8;

  virtual ~Gpu() = default;

  virtual const DeviceInfo& Info() const = 0;
  virtual size_t FreeMemory() const = 0;

  // Null when memory is short, which is not a failure of the GPU. Freeing waits for all work.
  virtual void* Allocate(size_t bytes) = 0;
  virtual void Free(void* memory) = 0;
  virtual void* AllocatePinned(size_t bytes) = 0;
  virtual void FreePinned(void* memory) = 0;

  // Their errors are not failures of the GPU. Closing waits for all work.
  virtual IpcMemory ExportMemory(const void* device, size_t bytes) = 0;
  virtual IpcMemory OpenMemory(const std::string& handle) = 0;
  virtual void CloseMemory(void* base) = 0;

  virtual void CopyToDevice(void* device, const void* pinned, size_t bytes) = 0;
  virtual void CopyToHost(void* pinned, const void* device, size_t bytes) = 0;

  // Lets a kernel have more than kDefaultSharedBytes, on every stream of this process.
  virtual void AllowSharedMemory(const KernelCall& call, size_t bytes) = 0;
  // The parameters are copied before this returns.
  virtual void Launch(const KernelCall& call, const LaunchShape& shape) = 0;
  // Whether the kernel's code for this GPU waits in AwaitEarlierKernels. Code for sm_80 does not,
  // even on a newer GPU.
  virtual bool CanOverlap(void (*kernel)()) = 0;
  // Whether the kernel's code for this GPU is sm_90a. The runtime does not tell that from sm_90, so
  // the kernel must: for any other target, its launch bound is one thread.
  virtual bool HasWgmma(void (*kernel)()) = 0;
  // Requires compute capability 9.0. It queues nothing.
  virtual TensorMap MapTensor(const BoxedMatrices& matrices) = 0;

  // Calls `work`, which queues kernels, between two readings of the GPU's clock. In a capture,
  // each replay takes them anew. The result must not outlive the GPU.
  virtual Stopwatch Bracket(const std::function<void()>& work) = 0;
  // The seconds that the kernels of `work` take once they are warm, without the host's part. It may
  // run them any number of times, none included, and waits.
  virtual double Benchmark(const std::function<void()>& work) = 0;

  // The kernels must not outlive the GPU.
  virtual LibraryOffer AskLibrary(const LibraryShape& shape, const LibraryWorkspace& workspace) = 0;

  virtual const nccl::Library& Nccl() = 0;
  // Makes the GPU this thread's current one, and returns the cudaStream_t.
  virtual void* Stream() = 0;

  // Between these two, kernels are recorded and not run, and nothing else may be queued or waited
  // for. The result queues them all as one graph, and must not outlive the GPU. It is empty if
  // memory is short.
  virtual void BeginCapture() = 0;
  virtual std::function<void()> EndCapture() = 0;

  // Waiting for an event waits for the work queued before it was last recorded, if it ever was.
  virtual void RecordEvent(int event) = 0;
  virtual void WaitForEvent(int event) = 0;
  // Whether all work has ended.
  virtual bool Idle() = 0;
  // Waits for all work. Returns the first failure, or an empty string.
  virtual std::string Synchronize() = 0;
  // The same, without waiting.
  virtual std::string Failure() const = 0;
};

}  // namespace lockstep::cuda
