// Where ops run: a CPU or one GPU, with its memory and its queue of work.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "kernels/tuning.h"

namespace lockstep {

// The shapes that a backend's ops accept. The defaults accept everything.
struct ShapeLimits {
  // Divides the width and the stride of every activation, and the input width of every weight.
  // Vocabularies and expert counts are exempt, and so are the logits over them.
  int width_multiple = 1;
  std::vector<int> head_dims;  // of Attention; empty: any
  // Of SparseAttention, and of Select's keys. These are widths too, as is Select's head count.
  int max_key_dim = INT_MAX;
  int max_value_dim = INT_MAX;
  int max_index_dim = INT_MAX;
  int max_state_dim = INT_MAX;  // DeltaRule's key_dim, which is a width, as is its value_dim
};

struct DeviceMemory {
  size_t total = 0;
  size_t free = 0;
};

// Owns device memory, and must not outlive its device.
using Buffer = std::unique_ptr<void, std::function<void(void*)>>;

// An AttentionBatch whose arrays are the host's, with the heads of its layers.
struct HostAttentionBatch {
  std::span<const AttentionSequence> sequences;
  std::span<const int32_t> block_table;
  int block_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  // 0: the plan must suit any
};

struct KernelTime {
  int64_t launches = 0;
  double seconds = 0;
};
using KernelTimes = std::map<std::string, KernelTime>;  // by the kernel's name

// Which GEMMs take a CPU's bf16 dot instruction. kAlways is for checks.
enum class DotUse : uint8_t { kNever, kAlways, kWhereFaster };

// A point in a device's queue of work.
using Fence = uint64_t;

// Copies are ordered with the ops of the same backend.
class Device {
 public:
  virtual ~Device() = default;

  // For people: "AVX2, 16 threads".
  virtual std::string Description() const = 0;
  virtual ShapeLimits Limits() const = 0;
  // Nothing where the memory is the host's.
  virtual std::optional<DeviceMemory> Memory() const = 0;

  // For checks: makes small inputs take the tiles that only large ones would. It changes no result.
  virtual void PreferLargeTiles(bool /*prefer*/) {}
  // Whether it has a bf16 dot instruction that should give the bits of fused multiply-adds. The
  // use starts as kNever, and the self-check changes it once it has seen those bits.
  virtual bool HasBf16Dot() const { return false; }
  virtual void UseBf16Dot(DotUse /*use*/) {}
  // Chooses among kernels that give equal bits, and returns what it chose as lines for the log.
  // Graphs that were recorded earlier keep their kernels.
  virtual absl::StatusOr<std::vector<std::string>> Tune(const TuningRequest& /*request*/) {
    return std::vector<std::string>();
  }
  // Times every kernel from now on, which slows the work. Any thread may ask for the totals.
  virtual void ProfileKernels() {}
  virtual KernelTimes ProfiledKernels() const { return {}; }

  // Divides a batch's attention into work for the device, once for all layers, and returns its
  // AttentionBatch::plan, which serves until the next call. Batches of as many sequences with one
  // query each get the same pointer, so a graph may hold it.
  virtual const void* PlanAttention(const HostAttentionBatch& /*batch*/) { return nullptr; }

  // Uninitialised and aligned to 64 bytes or more. Host memory is not touched until it is used.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;
  // `host` may be reused as soon as this returns.
  virtual void Upload(void* device, const void* host, size_t bytes) = 0;
  // `host` is filled by the time Synchronize returns, or Await for a later fence.
  virtual void Download(void* host, const void* device, size_t bytes) = 0;
  // Waits for all work. Reports the first device error, after which the device is unusable.
  virtual absl::Status Synchronize() = 0;
  // The same error if it is known already, without waiting.
  virtual absl::Status Fault() const = 0;

  // Whether work runs beside the host. Only then do the next three gain anything.
  virtual bool Queues() const = 0;
  // Await is Synchronize for the work that came before the fence alone.
  virtual Fence Mark() = 0;
  virtual absl::Status Await(Fence fence) = 0;
  // Returns a cheaper way to issue the ops that `ops` does, with the same arguments: a CUDA graph.
  // `ops` may also exchange and call OutsideGraph, may call nothing else, and may be kept. The
  // result must not outlive the device, and is empty if memory is short.
  virtual std::function<void()> Record(std::function<void()> ops) = 0;
  // Runs `work`, which may call anything but Record. In a recording it is kept instead, and every
  // replay runs it at this point, between two graphs.
  virtual void OutsideGraph(const std::function<void()>& work) { work(); }
};

}  // namespace lockstep
