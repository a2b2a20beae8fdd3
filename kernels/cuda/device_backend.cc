#include "kernels/cuda/device_backend.h"

#include <algorithm>
#include <functional>

#include "base/status.h"
#include "kernels/cuda/decode_plan.h"
#include "kernels/cuda/gemms.h"
#include "kernels/cuda/kernel_profile.h"
#include "kernels/cuda/parts.h"
#include "kernels/cuda/shape_limits.h"
#include "kernels/cuda/staging.h"
#include "kernels/cuda/tuner.h"

namespace lockstep::cuda {
namespace {

// Attention's partial results take this share of the GPU: 160 MB of an H100, which is enough for
// 4.9 million keys in a batch with 32 heads. Select keeps its scores there too.
constexpr size_t kWorkspaceDivisor = 512;
constexpr size_t kCounterBytes = Workspace::kCounters * sizeof(uint32_t);

// The counters, the plan and the data lie in this order. The plan has room for several items for
// each span whose results fit the data.
struct WorkspaceLayout {
  explicit WorkspaceLayout(const DeviceInfo& info)
      : data_bytes(info.memory / kWorkspaceDivisor),
        plan_bytes(LibraryOffer::Aligned(data_bytes / 64 + (16 << 10))) {}

  size_t bytes() const {
    return kCounterBytes + plan_bytes + std::max(data_bytes, kFewestWorkspaceBytes);
  }
  Workspace At(void* memory) const {
    char* plan = static_cast<char*>(memory) + kCounterBytes;
    return {static_cast<uint32_t*>(memory), plan + plan_bytes, data_bytes, plan, plan_bytes};
  }

  size_t data_bytes;
  size_t plan_bytes;
};

absl::Status StatusOf(const std::string& failure) {
  return failure.empty() ? absl::OkStatus() : absl::InternalError("CUDA: " + failure);
}

absl::Status Finish(Gpu& gpu) { return StatusOf(gpu.Synchronize()); }

absl::StatusOr<Buffer> AllocateOn(Gpu& gpu, size_t bytes) {
  void* memory = gpu.Allocate(std::max<size_t>(bytes, 1));
  if (memory != nullptr) return Buffer(memory, [&gpu](void* freed) { gpu.Free(freed); });
  LS_RETURN_IF_ERROR(Finish(gpu));
  return absl::ResourceExhaustedError(
      absl::StrFormat("cannot allocate %d bytes on %s: %d of %d are free", bytes, gpu.Info().name,
                      gpu.FreeMemory(), gpu.Info().memory));
}

class CudaDevice final : public Device {
 public:
  CudaDevice(std::unique_ptr<Gpu> gpu, Buffer pinned, Buffer workspace)
      : gpu_(std::move(gpu)),
        pinned_(std::move(pinned)),
        workspace_(std::move(workspace)),
        staging_(*gpu_, pinned_.get()),
        profile_(*gpu_),
        stream_(*gpu_, WorkspaceLayout(gpu_->Info()).At(workspace_.get())) {
    staging_.Upload(workspace_.get(), std::vector<char>(kCounterBytes).data(), kCounterBytes);
    stream_.SetGemmChoices(&gemm_choices_);
    stream_.SetWgmma(KernelsHaveWgmma(*gpu_));
  }

  Stream& stream() { return stream_; }

  std::string Description() const override {
    const DeviceInfo& info = gpu_->Info();
    return absl::StrFormat("%s, sm_%d%d, %d SMs%s%s", info.name, info.major, info.minor,
                           info.multiprocessors, info.software.empty() ? "" : ", ", info.software);
  }

  ShapeLimits Limits() const override { return AcceptedShapes(); }

  std::optional<DeviceMemory> Memory() const override {
    return DeviceMemory{.total = gpu_->Info().memory, .free = gpu_->FreeMemory()};
  }

  void PreferLargeTiles(bool prefer) override { stream_.AssumeOneMultiprocessor(prefer); }
  absl::StatusOr<std::vector<std::string>> Tune(const TuningRequest& request) override {
    gemm_choices_ = {};
    LS_ASSIGN_OR_RETURN(Tuned tuned, cuda::Tune(*this, stream_, request));
    gemm_choices_ = std::move(tuned.gemms);
    return std::move(tuned.log);
  }
  void ProfileKernels() override { stream_.SetProfile(&profile_); }
  KernelTimes ProfiledKernels() const override { return profile_.Totals(); }

  const void* PlanAttention(const HostAttentionBatch& batch) override {
    const DecodePlan plan = PlanDecodes(batch, stream_.workspace(), stream_.multiprocessors());
    if (plan.items.empty()) return nullptr;
    const std::vector<std::byte> bytes = plan.Bytes();
    Upload(stream_.workspace().plan, bytes.data(), bytes.size());
    return stream_.workspace().plan;
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return AllocateOn(*gpu_, bytes); }
  void Upload(void* device, const void* host, size_t bytes) override {
    staging_.Upload(device, host, bytes);
  }
  void Download(void* host, const void* device, size_t bytes) override {
    staging_.Download(host, device, bytes);
  }
  absl::Status Synchronize() override {
    absl::Status status = Finish(*gpu_);
    staging_.DeliverAll();
    profile_.Collect();
    return status;
  }
  absl::Status Fault() const override { return StatusOf(gpu_->Failure()); }

  bool Queues() const override { return true; }
  Fence Mark() override { return staging_.Mark(); }
  absl::Status Await(Fence fence) override {
    staging_.Await(fence);
    profile_.Collect();
    return Fault();
  }
  std::function<void()> Record(std::function<void()> ops) override {
    return profile_.Record([&]() -> std::function<void()> {
      Pieces pieces;
      recording_ = &pieces;
      gpu_->BeginCapture();
      ops();
      pieces.push_back(gpu_->EndCapture());
      recording_ = nullptr;
      if (std::ranges::any_of(pieces, std::logical_not())) return nullptr;
      return [pieces = std::move(pieces)] {
        for (const std::function<void()>& piece : pieces) piece();
      };
    });
  }
  // An empty graph is kept like any other, so that all ranks make the same captures, as NCCL needs.
  void OutsideGraph(const std::function<void()>& work) override {
    if (recording_ == nullptr) return work();
    recording_->push_back(gpu_->EndCapture());
    recording_->push_back(work);
    gpu_->BeginCapture();
  }

 private:
  // Graphs, with the host's work between them. A graph that found no memory is null.
  using Pieces = std::vector<std::function<void()>>;

  std::unique_ptr<Gpu> gpu_;
  Buffer pinned_;
  Buffer workspace_;
  Staging staging_;
  KernelProfile profile_;
  Stream stream_;
  GemmChoices gemm_choices_;
  Pieces* recording_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::unique_ptr<Gpu> gpu) {
  LS_RETURN_IF_ERROR(Finish(*gpu));
  const DeviceInfo& info = gpu->Info();
  if (info.major < 8) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s has compute capability %d.%d, and bf16 tensor cores need 8.0 or more",
                        info.name, info.major, info.minor));
  }
  Buffer pinned(gpu->AllocatePinned(Staging::kBytes),
                [owner = gpu.get()](void* freed) { owner->FreePinned(freed); });
  if (pinned == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot pin %d bytes of host memory for CUDA", Staging::kBytes));
  }
  LS_ASSIGN_OR_RETURN(Buffer workspace, AllocateOn(*gpu, WorkspaceLayout(info).bytes()));
  auto device =
      std::make_unique<CudaDevice>(std::move(gpu), std::move(pinned), std::move(workspace));
  Stream& stream = device->stream();
  Backend::Parts parts{.ops = MakeOps(stream),
                       .packer = MakeWeightPacker(*device, stream),
                       .interconnect = MakeInterconnect(*device, stream)};
  parts.device = std::move(device);
  return std::make_unique<Backend>(std::move(parts));
}

}  // namespace lockstep::cuda
