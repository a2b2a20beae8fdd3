// Device, in software. Queued work runs only when the host waits for it.

#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_backend.h"
#include "tests/cuda_emulator/emulator.h"
#include "tests/cuda_emulator/grid.h"
#include "tests/cuda_emulator/ipc.h"
#include "tests/cuda_emulator/memory.h"
#include "tests/cuda_emulator/nccl_double.h"

namespace lockstep {
namespace emulator {
namespace {

void Multiply(const cuda::ProductShape& shape, const LibraryDot& dot, const void* x,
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

class EmulatedDevice final : public cuda::Device, public NcclStream {
 public:
  explicit EmulatedDevice(const Options& options)
      : options_(options), memory_(options.card.memory) {}

  const cuda::DeviceInfo& Info() const override { return options_.card; }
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
    CopyToDevice(base, bytes.data(), bytes.size());
    Synchronize();
    return {.base = base, .bytes = bytes.size()};
  }

  void CloseMemory(void* base) override { Free(base); }

  void CopyToDevice(void* device, const void* pinned, size_t bytes) override {
    RefuseInCapture("an upload");
    if (!memory_.Holds(device, bytes)) return Fail("an upload lies outside any allocation");
    queue_.emplace_back([=] { std::memcpy(device, pinned, bytes); });
  }

  void CopyToHost(void* pinned, const void* device, size_t bytes) override {
    RefuseInCapture("a download");
    if (!memory_.Holds(device, bytes)) return Fail("a download lies outside any allocation");
    queue_.emplace_back([=] { std::memcpy(pinned, device, bytes); });
  }

  void AllowSharedMemory(const cuda::KernelCall& call, size_t bytes) override {
    if (bytes > cuda::kPortableSharedBytes) {
      return Fail(
          absl::StrFormat("%s: not every card has %d bytes of shared memory", call.name, bytes));
    }
    allowed_shared_[call.kernel] = bytes;
  }

  void Launch(const cuda::KernelCall& call, const cuda::LaunchShape& shape) override {
    if (const char* limit = BrokenLimit(call, shape)) {
      return Fail(absl::StrFormat("%s: the launch breaks the limit on %s", call.name, limit));
    }
    trace().kernels.insert(call.name);
    const char* bytes = static_cast<const char*>(call.params);
    Queue([this, call, shape, params = std::vector(bytes, bytes + call.params_bytes)] {
      cuda::KernelCall copied = call;
      copied.params = params.data();
      Fail(RunGrid(copied, shape, finished_, options_, memory_));
    });
    if (options_.lent) Synchronize();
  }

  cuda::LibraryOffer AskLibrary(const cuda::ProductShape& shape) override {
    if (options_.library.empty()) return {.error = "the emulator has none"};
    cuda::LibraryOffer offer;
    for (const LibraryDot& dot : options_.library) {
      offer.kernels.emplace_back([this, shape, dot](const void* x, const void* weight, void* out) {
        if (!dot) return false;
        trace().library_rows.push_back(shape.rows);
        Queue([=] { Multiply(shape, dot, x, weight, out); });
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
    Queue(std::move(work));
    stalled_ = std::move(stalled);
    exchanges_ |= !stalled_;
    if (!stalled_ && captured_ == nullptr) Synchronize();
  }

  void BeginCapture() override {
    ++captures_;
    RefuseInCapture("another capture");
    captured_ = std::make_shared<Kernels>();
  }

  std::function<void()> EndCapture() override {
    if (!options_.room_for_graphs) {
      captured_ = nullptr;
      return nullptr;
    }
    trace().graphs.push_back(static_cast<int>(captured_->size()));
    return [this, kernels = std::exchange(captured_, nullptr)] {
      RefuseInCapture("a replay");
      ++trace().replays;
      queue_.insert(queue_.end(), kernels->begin(), kernels->end());
      if (exchanges_) Synchronize();
    };
  }

  void RecordEvent(int event) override {
    RefuseInCapture("an event");
    events_.at(event) = finished_ + queue_.size();
  }
  void WaitForEvent(int event) override { RunUntil(events_.at(event)); }
  bool Idle() override {
    if (stalled_ && stalled_()) return false;
    stalled_ = nullptr;
    Synchronize();
    return true;
  }
  std::string Synchronize() override {
    RunUntil(finished_ + queue_.size());
    return failure_;
  }
  std::string Failure() const override { return failure_; }

 private:
  using Kernels = std::vector<std::function<void()>>;

  Trace& trace() { return options_.trace != nullptr ? *options_.trace : unread_trace_; }

  void Queue(std::function<void()> kernel) {
    if (captured_ != nullptr) return captured_->push_back(std::move(kernel));
    ++trace().launches;
    queue_.push_back(std::move(kernel));
  }

  void RefuseInCapture(const char* what) {
    if (captured_ != nullptr) Fail(absl::StrFormat("%s while a graph is being recorded", what));
  }

  const char* BrokenLimit(const cuda::KernelCall& call, const cuda::LaunchShape& shape) const {
    const auto allowed = allowed_shared_.find(call.kernel);
    if (shape.blocks < 1 || shape.blocks_y < 1 || shape.blocks_y > 65535) return "the grid";
    if (shape.threads < 1 || shape.threads > 1024) return "threads";
    if (call.params_bytes > 4096) return "parameters";
    if (shape.shared_bytes >
        (allowed != allowed_shared_.end() ? allowed->second : cuda::kDefaultSharedBytes)) {
      return "shared memory";
    }
    return nullptr;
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
  std::map<void (*)(), size_t> allowed_shared_;
  std::deque<std::function<void()>> queue_;
  std::shared_ptr<Kernels> captured_;  // null outside a capture
  int captures_ = 0;
  bool exchanges_ = false;
  std::function<bool()> stalled_;  // for the last piece of work; may be null
  Trace unread_trace_;
  uint64_t finished_ = 0;                   // pieces of work
  std::array<uint64_t, kEvents> events_{};  // how many of them each event follows
  std::string failure_;
};

}  // namespace

std::unique_ptr<cuda::Device> MakeDevice(const Options& options) {
  return std::make_unique<EmulatedDevice>(options);
}

}  // namespace emulator

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device, std::optional<void*> stream) {
  if (device < 0 || device >= 8) {
    return absl::InvalidArgumentError(
        absl::StrFormat("no CUDA device %d: the emulator has eight", device));
  }
  return cuda::MakeBackend(emulator::MakeDevice({.lent = stream.has_value()}));
}

}  // namespace lockstep
