// A device: its ops, and the memory that they work on.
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
#include "kernels/collectives.h"
#include "kernels/ops.h"
#include "kernels/tuning.h"
#include "kernels/uniform_noise.h"

namespace lockstep {

// How a bf16 dot product is added up: the one thing in which backends may differ.
enum class Arithmetic : uint8_t { kFma, kAmpere, kHopper, kUnknown };

constexpr const char* NameOf(Arithmetic arithmetic) {
  constexpr const char* kNames[] = {"fma", "ampere", "hopper", "unknown"};
  return kNames[static_cast<int>(arithmetic)];
}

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
};

struct DeviceMemory {
  size_t total = 0;
  size_t free = 0;
};

// Owns device memory, and must not outlive its backend.
using Buffer = std::unique_ptr<void, std::function<void(void*)>>;

// Device memory as another process on the host may name it.
struct ExportedBuffer {
  std::string handle;  // of the whole allocation
  size_t offset = 0;
};

struct ImportedBuffer {
  Buffer memory;
  size_t bytes = 0;
};

// An AttentionBatch whose arrays are the host's, with the heads of its layers.
struct HostAttentionBatch {
  std::span<const AttentionSequence> sequences;
  std::span<const int32_t> block_table;
  int block_size = 0;
  int heads = 0;
  int kv_heads = 0;
};

struct KernelTime {
  int64_t launches = 0;
  double seconds = 0;
};
using KernelTimes = std::map<std::string, KernelTime>;  // by the kernel's name

// A point in a backend's queue of work.
using Fence = uint64_t;

// One thread at a time may use a backend. Copies are ordered with the ops.
class Backend : public Ops {
 public:
  // For people: "AVX2, 16 threads".
  virtual std::string Description() const = 0;
  virtual ShapeLimits Limits() const = 0;
  // Nothing where the memory is the host's.
  virtual std::optional<DeviceMemory> Memory() const = 0;

  // For checks: makes small inputs take the tiles that only large ones would. It changes no result.
  virtual void PreferLargeTiles(bool /*prefer*/) {}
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
  // Waits for all work. Reports the first device error, after which the backend is unusable.
  virtual absl::Status Synchronize() = 0;
  // The same error if it is known already, without waiting.
  virtual absl::Status Fault() const = 0;

  // Whether work runs beside the host. Only then do the next three gain anything.
  virtual bool Queues() const = 0;
  // Await is Synchronize for the work that came before the fence alone.
  virtual Fence Mark() = 0;
  virtual absl::Status Await(Fence fence) = 0;
  // Returns a cheaper way to issue the ops that `ops` does, with the same arguments: a CUDA graph.
  // `ops` may also exchange, may call nothing else, and may be kept. The result must not outlive
  // the backend, and is empty if memory is short.
  virtual std::function<void()> Record(std::function<void()> ops) = 0;

  // CUDA's interprocess handles. A failure here is not one of the device.
  virtual absl::StatusOr<ExportedBuffer> Export(const void* device, size_t bytes) = 0;
  virtual absl::StatusOr<ImportedBuffer> Import(const std::string& handle) = 0;

  // One rank makes the id, and all join with it. A failure here is not one of the device either.
  // The group must not outlive the backend, nor be outlived by a recording of its exchanges.
  virtual absl::StatusOr<std::string> NewNcclId() = 0;
  virtual absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(const NcclOptions& options) = 0;

  // The elements that one packed matrix takes: a packed Weight's group_stride.
  virtual int64_t PackedSize(int rows, int cols) const = 0;
  // Writes dense host rows, of the weight's type, into one matrix of a packed weight from
  // `first_row` on. Rows may arrive in any pieces and order, and may be written again.
  virtual void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) = 0;
  // The same for rows of noise, which are made where the weight is.
  virtual void FillWeight(const Weight& weight, int group, int first_row, int rows,
                          const UniformNoise& noise) = 0;

  // PackedSize and WriteWeight for a quantised weight. `codes` is [rows, CodeBytes], and `scales`
  // is the whole matrix's [ScaleRows, ScaleCols]. Both are the host's, and either may come first.
  virtual int64_t QuantizedSize(int rows, int cols, Quantization quantization) const = 0;
  virtual void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                          const uint8_t* codes) = 0;
  virtual void WriteScales(const Weight& weight, int group, const float* scales) = 0;
};

}  // namespace lockstep
