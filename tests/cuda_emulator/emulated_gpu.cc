// Gpu, in software. Queued work runs only when the host waits for it.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/views.h"
#include "tests/cuda_emulator/emulator.h"
#include "tests/cuda_emulator/grid.h"
#include "tests/cuda_emulator/hopper.h"
#include "tests/cuda_emulator/ipc.h"
#include "tests/cuda_emulator/memory.h"
#include "tests/cuda_emulator/nccl_double.h"

namespace lockstep::emulator {
namespace {

void Multiply(const cuda::LibraryShape& shape, const LibraryDot& dot, const void* x,
              const void* weight, void* out) {
  const Matrix results = Matrix::Dense(out, DType::kBf16, shape.rows, shape.outputs);
  for (int row = 0; row < shape.rows; ++row) {
    for (int col = 0; col < shape.outputs; ++col) {
      results.Set(row, col,
                  dot(static_cast<const uint16_t*>(x) + row * shape.inputs,
                      static_cast<const uint16_t*>(weight) + col * shape.inputs, shape));
    }
  }
}

bool IsPlanted(const std::string& prefix, std::string_view kernel) {
  return !prefix.empty() && kernel.starts_with(prefix);
}

// As in CUDA, a kernel's limit on shared memory holds for every stream of the process.
class SharedMemoryLimits {
 public:
  static void Set(void (*kernel)(), size_t bytes) {
    const std::lock_guard lock(mutex_);
    limits_[kernel] = bytes;
  }
  static size_t Of(void (*kernel)()) {
    const std::lock_guard lock(mutex_);
    return limits_.try_emplace(kernel, cuda::kDefaultSharedBytes).first->second;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<void (*)(), size_t> limits_;
};

class EmulatedGpu final : public cuda::Gpu, public NcclStream {
 public:
  explicit EmulatedGpu(const Options& options) : options_(options), memory_(options.gpu.memory) {
    options_.gpu.emulated = true;
    if (const char* kernels = std::getenv("CUDA_EMULATOR_FAULT")) options_.idle_kernels = kernels;
  }

  const cuda::DeviceInfo& Info() const override { return options_.gpu; }
  size_t FreeMemory() const override { return memory_.free(); }

  void* Allocate(size_t bytes) override {
    RefuseInCapture("an allocation");
    return memory_.Allocate(bytes);
  }
  void Free(void* memory) override {
    Synchronize();
    if (!memory_.Free(memory)) Fail("a kernel wrote beyond the end of an allocation");
  }

  void* AllocatePinned(size_t bytes) override { return std::malloc(bytes); }
  void FreePinned(void* memory) override {
    Synchronize();
    std::free(memory);
  }

  cuda::IpcMemory ExportMemory(const void* device, size_t bytes) override {
    return {.handle = ExportCopy(device, bytes), .base = const_cast<void*>(device), .bytes = bytes};
  }

  cuda::IpcMemory OpenMemory(const std::string& handle) override {
    const std::optional<std::string> copy = ReadExportedCopy(handle);
    if (!copy) return {.error = "invalid resource handle"};
    const std::string& bytes = *copy;
    void* base = Allocate(bytes.size());
    if (base == nullptr) return {.error = "out of memory"};
    memory_.SetOpen(base, true);
    std::ranges::copy(bytes, static_cast<char*>(base));
    memory_.SetOpen(base, false);
    return {.base = base, .bytes = bytes.size()};
  }

  void CloseMemory(void* base) override { Free(base); }

  void CopyToDevice(void* device, const void* pinned, size_t bytes) override {
    RefuseInCapture("an upload");
    if (!memory_.Holds(device, bytes)) return Fail("an upload lies outside any allocation");
    trace().uploaded_bytes += static_cast<int64_t>(bytes);
    queue_.emplace_back([=] { std::memcpy(device, pinned, bytes); });
  }

  void CopyToHost(void* pinned, const void* device, size_t bytes) override {
    RefuseInCapture("a download");
    if (!memory_.Holds(device, bytes)) return Fail("a download lies outside any allocation");
    trace().downloaded_bytes += static_cast<int64_t>(bytes);
    queue_.emplace_back([=] { std::memcpy(pinned, device, bytes); });
  }

  void AllowSharedMemory(const cuda::KernelCall& call, size_t bytes) override {
    if (bytes > (HasWgmma(call.kernel) ? cuda::kHopperSharedBytes : cuda::kPortableSharedBytes)) {
      return Fail(
          absl::StrFormat("%s: not every GPU has %d bytes of shared memory", call.name, bytes));
    }
    SharedMemoryLimits::Set(call.kernel, bytes);
  }

  void Launch(const cuda::KernelCall& call, const cuda::LaunchShape& shape) override {
    if (const char* limit = BrokenLimit(call, shape)) {
      return Fail(absl::StrFormat("%s: the launch breaks the limit on %s", call.name, limit));
    }
    Tick(call.name, shape);
    if (benchmarking_) return;
    trace().kernels.insert(call.name);
    trace().overlaps += call.overlaps;
    // No parameter needs a stricter alignment than a tensor map.
    std::vector<cuda::TensorMap> params(call.params_bytes / sizeof(cuda::TensorMap) + 1);
    std::memcpy(params.data(), call.params, call.params_bytes);
    Queue([this, call, shape, params = std::move(params)] {
      if (IsPlanted(options_.idle_kernels, call.name)) return;
      cuda::KernelCall copied = call;
      copied.params = params.data();
      const bool is_new = guarded_.emplace(call.kernel, shape.blocks, shape.blocks_y).second;
      Fail(RunGrid(copied, shape, {finished_, is_new && !options_.lent}, options_, memory_));
    });
    if (call.overlaps && IsPlanted(options_.hasty_kernels, call.name)) {
      Kernels& kernels = captured_ != nullptr ? *captured_ : queue_;
      if (kernels.size() > 1) std::swap(kernels.rbegin()[0], kernels.rbegin()[1]);
    }
    if (options_.lent) Synchronize();
  }

  bool CanOverlap(void (* /*kernel*/)()) override { return options_.gpu.major >= 9; }

  bool HasWgmma(void (* /*kernel*/)()) override {
    return options_.gpu.major == 9 && options_.built_for_sm90a;
  }

  cuda::TensorMap MapTensor(const cuda::BoxedMatrices& matrices) override {
    if (const char* refusal = hopper::Refusal(matrices)) {
      Fail(absl::StrFormat("a tensor map is refused: %s", refusal));
    }
    return hopper::Encode(matrices);
  }

  cuda::Stopwatch Bracket(const std::function<void()>& work) override {
    elapsed_ = 0;
    work();
    return [this, seconds = elapsed_] {
      Synchronize();
      return seconds;
    };
  }

  // The launches are checked, and none is run.
  double Benchmark(const std::function<void()>& work) override {
    RefuseInCapture("a benchmark");
    benchmarking_ = true;
    const cuda::Stopwatch stopwatch = Bracket(work);
    benchmarking_ = false;
    return stopwatch();
  }

  cuda::LibraryOffer AskLibrary(const cuda::LibraryShape& shape,
                                const cuda::LibraryWorkspace& workspace) override {
    if (options_.library.empty()) return {.error = "the emulator has none"};
    if ((workspace.bytes > 0 && !memory_.Holds(workspace.data.get(), workspace.bytes)) ||
        reinterpret_cast<uintptr_t>(workspace.data.get()) % cuda::LibraryOffer::kAlignment != 0) {
      Fail("the library's workspace is misaligned, or lies outside any allocation");
    }
    cuda::LibraryOffer offer;
    for (const LibraryDot& dot : options_.library) {
      const std::string name = absl::StrFormat("library%d", offer.kernels.size());
      offer.kernels.emplace_back([=, this](const void* x, const void* weight, void* out) {
        if (!dot) return false;
        Tick(name, {.blocks = shape.rows, .blocks_y = shape.outputs});
        if (benchmarking_) return true;
        trace().library_rows.push_back(shape.rows);
        Queue([=, scratch = std::span(static_cast<unsigned char*>(workspace.data.get()),
                                      workspace.bytes)] {
          std::ranges::fill(scratch, kPoison);
          Multiply(shape, dot, x, weight, out);
        });
        return true;
      });
    }
    return offer;
  }

  const cuda::nccl::Library& Nccl() override { return NcclDouble(); }
  void* Stream() override { return static_cast<NcclStream*>(this); }
  bool Owns(const void* data, size_t bytes) const override {
    return options_.lent || memory_.Holds(data, bytes);
  }
  int capture() const override { return captured_ != nullptr ? captures_ : 0; }
  void Communicate(std::function<void()> work, std::function<bool()> stalled) override {
    const bool exchanges = !stalled;
    if (!exchanges) stalls_.emplace_back(queued(), std::move(stalled));
    Queue(std::move(work));
    if (!exchanges) return;
    captured_an_exchange_ = captured_ != nullptr;
    if (captured_ == nullptr) RunUntil(queued());
  }

  void BeginCapture() override {
    ++captures_;
    RefuseInCapture("another capture");
    captured_ = std::make_shared<Kernels>();
    captured_an_exchange_ = false;
  }

  std::function<void()> EndCapture() override {
    if (!options_.room_for_graphs) {
      captured_ = nullptr;
      return nullptr;
    }
    trace().graphs.push_back(static_cast<int>(captured_->size()));
    return [this, kernels = std::exchange(captured_, nullptr), exchanges = captured_an_exchange_] {
      RefuseInCapture("a replay");
      ++trace().replays;
      queue_.insert(queue_.end(), kernels->begin(), kernels->end());
      if (exchanges) RunUntil(queued());  // The peers are waiting. Any other graph runs late.
    };
  }

  void RecordEvent(int event) override {
    RefuseInCapture("an event");
    events_.at(event) = queued();
  }
  void WaitForEvent(int event) override { Await(events_.at(event)); }
  bool Idle() override {
    for (; !stalls_.empty(); stalls_.pop_front()) {
      const auto& [earlier, stalled] = stalls_.front();
      RunUntil(earlier);
      if (finished_ == earlier && stalled()) return false;
    }
    Synchronize();
    return true;
  }
  std::string Synchronize() override {
    Await(queued());
    return failure_;
  }
  std::string Failure() const override { return failure_; }

 private:
  using Kernels = std::deque<std::function<void()>>;

  Trace& trace() { return options_.trace != nullptr ? *options_.trace : unread_trace_; }

  void Queue(std::function<void()> kernel) {
    if (captured_ != nullptr) return captured_->push_back(std::move(kernel));
    ++trace().launches;
    queue_.push_back(std::move(kernel));
  }

  void Tick(std::string_view kernel, const cuda::LaunchShape& shape) {
    elapsed_ += options_.clock ? options_.clock(kernel, shape) : 1e-6;
  }

  void RefuseInCapture(const char* what) {
    if (captured_ != nullptr) Fail(absl::StrFormat("%s while a graph is being recorded", what));
  }

  static const char* BrokenLimit(const cuda::KernelCall& call, const cuda::LaunchShape& shape) {
    if (shape.blocks < 1 || shape.blocks_y < 1 || shape.blocks_y > 65535) return "the grid";
    if (shape.threads < 1 || shape.threads > 1024) return "threads";
    if (call.params_bytes > 4096) return "parameters";
    if (shape.shared_bytes > SharedMemoryLimits::Of(call.kernel)) return "shared memory";
    return nullptr;
  }

  uint64_t queued() const { return finished_ + queue_.size(); }

  void Await(uint64_t count) {
    trace().waits += count > awaited_;
    awaited_ = std::max(awaited_, count);
    RunUntil(count);
  }

  void RunUntil(uint64_t count) {
    RefuseInCapture("a wait");
    if (finished_ >= count) return;
    memory_.SetOpen(true);
    for (; finished_ < count; ++finished_) {
      if (failure_.empty()) queue_.front()();
      queue_.pop_front();
    }
    memory_.SetOpen(false);
  }

  void Fail(const std::string& failure) {
    if (failure_.empty()) failure_ = failure;
  }

  Options options_;
  GlobalMemory memory_;
  std::set<std::tuple<void (*)(), int, int>> guarded_;  // the kernels and grids that have run
  double elapsed_ = 0;                                  // on the false clock
  bool benchmarking_ = false;
  Kernels queue_;
  std::shared_ptr<Kernels> captured_;  // null outside a capture
  int captures_ = 0;
  bool captured_an_exchange_ = false;
  // Work that may wait for a peer: how many pieces come before it, and whether it would now.
  std::deque<std::pair<uint64_t, std::function<bool()>>> stalls_;
  Trace unread_trace_;
  uint64_t finished_ = 0;                   // pieces of work
  uint64_t awaited_ = 0;                    // of those
  std::array<uint64_t, kEvents> events_{};  // how many of them each event follows
  std::string failure_;
};

}  // namespace

std::unique_ptr<cuda::Gpu> MakeDevice(const Options& options) {
  return std::make_unique<EmulatedGpu>(options);
}

}  // namespace lockstep::emulator
