#include "kernels/cuda/device_backend.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/decode_plan.h"
#include "kernels/cuda/gemms.h"
#include "kernels/cuda/kernel_profile.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/nccl_group.h"
#include "kernels/cuda/quantized_layout.h"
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

  size_t bytes() const { return kCounterBytes + plan_bytes + data_bytes; }
  Workspace At(void* memory) const {
    char* plan = static_cast<char*>(memory) + kCounterBytes;
    return {static_cast<uint32_t*>(memory), plan + plan_bytes, data_bytes, plan, plan_bytes};
  }

  size_t data_bytes;
  size_t plan_bytes;
};

Gemm GemmOf(const MatMulArgs& args) {
  return {args.x, args.weight, {}, args.bias, nullptr, args.groups, args.out};
}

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

// MXFP4's scales as E8M0.
std::vector<uint8_t> ExponentsOf(const QuantizedLayout& layout, const float* scales) {
  const size_t stride = layout.ScaleRowBytes();
  const int cols = layout.blocks.ScaleCols(layout.cols);
  std::vector<uint8_t> exponents(layout.rows * stride);
  for (int row = 0; row < layout.rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      exponents[row * stride + col] = static_cast<uint8_t>(BitsOf(*scales++) >> 23);
    }
  }
  return exponents;
}

class DeviceBackend final : public Backend {
 public:
  DeviceBackend(std::unique_ptr<Gpu> device, Buffer pinned, Buffer workspace)
      : gpu_(std::move(device)),
        pinned_(std::move(pinned)),
        workspace_(std::move(workspace)),
        staging_(*gpu_, pinned_.get()),
        profile_(*gpu_),
        stream_(*gpu_, WorkspaceLayout(gpu_->Info()).At(workspace_.get())),
        gemms_(stream_) {
    staging_.Upload(workspace_.get(), std::vector<char>(kCounterBytes).data(), kCounterBytes);
  }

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
    gemms_.Choose({});
    LS_ASSIGN_OR_RETURN(Tuned tuned, cuda::Tune(*this, stream_, request));
    gemms_.Choose(std::move(tuned.gemms));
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
    return profile_.Record([&] {
      gpu_->BeginCapture();
      ops();
      return gpu_->EndCapture();
    });
  }

  absl::StatusOr<ExportedBuffer> Export(const void* device, size_t bytes) override {
    const IpcMemory shared = gpu_->ExportMemory(device, bytes);
    if (!shared.error.empty()) return Invalid("cannot share this memory: %s", shared.error);
    const size_t offset = static_cast<const char*>(device) - static_cast<char*>(shared.base);
    return ExportedBuffer{shared.handle, offset};
  }

  absl::StatusOr<ImportedBuffer> Import(const std::string& handle) override {
    if (handle.size() != kIpcHandleBytes) {
      return Invalid("a CUDA IPC handle has %d bytes, not %d", kIpcHandleBytes, handle.size());
    }
    const IpcMemory shared = gpu_->OpenMemory(handle);
    if (!shared.error.empty()) return Invalid("cannot open the handle: %s", shared.error);
    return ImportedBuffer{Buffer(shared.base, [this](void* base) { gpu_->CloseMemory(base); }),
                          shared.bytes};
  }

  absl::StatusOr<std::string> NewNcclId() override { return cuda::NewNcclId(*gpu_); }
  absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(const NcclOptions& options) override {
    return cuda::JoinNccl(*gpu_, *this, options);
  }

  // Row-major already suits cp.async and ldmatrix, so packing changes nothing.
  int64_t PackedSize(int rows, int cols) const override { return int64_t{rows} * cols; }
  void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) override {
    Upload(weight.Group(group).Address(first_row), host.data,
           PackedSize(host.rows, host.cols) * SizeOf(host.dtype));
  }
  void FillWeight(const Weight& weight, int group, int first_row, int rows,
                  const UniformNoise& noise) override {
    Fill(stream_, weight.Group(group).Rows(first_row, rows), noise);
  }

  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override {
    return QuantizedLayout{rows, cols, quantization}.Bytes() / SizeOf(DType::kBf16);
  }
  void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                  const uint8_t* codes) override {
    const QuantizedLayout layout = QuantizedLayout::Of(weight);
    char* to = static_cast<char*>(weight.GroupData(group)) + layout.CodeRow(first_row);
    Upload(to, codes, layout.CodeRow(rows));
    ArrangeCodes(stream_, layout.blocks.encoding, to, rows, layout.blocks.CodeBytes(weight.cols));
  }
  void WriteScales(const Weight& weight, int group, const float* scales) override {
    const QuantizedLayout layout = QuantizedLayout::Of(weight);
    char* to = static_cast<char*>(weight.GroupData(group)) + layout.ScaleRow(0);
    const auto bytes =
        static_cast<size_t>(layout.blocks.ScaleRows(weight.rows)) * layout.ScaleRowBytes();
    if (layout.blocks.encoding == Encoding::kE4m3) return Upload(to, scales, bytes);
    Upload(to, ExponentsOf(layout, scales).data(), bytes);
  }

  void Embed(const EmbedArgs& args) override {
    CopyRows({.count = args.out.rows,
              .from = args.table.Group(0),
              .from_rows = args.token_ids,
              .to = args.out});
  }
  void CopyRows(const CopyRowsArgs& args) override { cuda::CopyRows(stream_, args); }
  void Scale(const ScaleArgs& args) override { cuda::Scale(stream_, args); }
  void Add(const AddArgs& args) override { cuda::Add(stream_, args); }
  void RmsNorm(const RmsNormArgs& args) override { cuda::RmsNorm(stream_, args); }
  void LayerNorm(const LayerNormArgs& args) override { cuda::LayerNorm(stream_, args); }
  void Rope(const RopeArgs& args) override { cuda::Rope(stream_, args); }

  void MatMul(const MatMulArgs& args) override { gemms_.Run(GemmOf(args)); }
  void SwiGlu(const SwiGluArgs& args) override { cuda::SwiGlu(stream_, args); }
  void GatedMatMul(const GatedMatMulArgs& args) override {
    gemms_.Run({args.x, args.gate, args.up, args.gate_bias, args.up_bias, args.groups, args.out,
                args.limit});
  }
  void Attention(const AttentionArgs& args) override {
    if (args.q.rows == 0) return;
    if (args.q.dtype == DType::kF32) return AttentionF32(stream_, args);
    const bool planned = args.batch.plan != nullptr;
    if (!planned || args.batch.max_queries > 1) AttentionBf16(stream_, args);
    if (planned) DecodeAttentionBf16(stream_, args);
  }

  void Pool(const PoolArgs& args) override { cuda::Pool(stream_, args); }
  void Select(const SelectArgs& args) override { cuda::Select(stream_, args); }
  void SparseAttention(const SparseAttentionArgs& args) override {
    if (args.q.rows == 0) return;
    (args.q.dtype == DType::kBf16 ? SparseAttentionBf16 : SparseAttentionF32)(stream_, args);
  }

  void ReadStreams(const ReadStreamsArgs& args) override { cuda::ReadStreams(stream_, args); }
  void WriteStreams(const WriteStreamsArgs& args) override { cuda::WriteStreams(stream_, args); }

  void RouterLogits(const RouterLogitsArgs& args) override { cuda::RouterLogits(stream_, args); }
  void Route(const RouteArgs& args) override { cuda::Route(stream_, args); }
  void Dispatch(const DispatchArgs& args) override { cuda::Dispatch(stream_, args); }
  void LookUp(const LookUpArgs& args) override { cuda::LookUp(stream_, args); }
  void Combine(const CombineArgs& args) override { cuda::Combine(stream_, args); }

  void Penalize(const PenalizeArgs& args) override { cuda::Penalize(stream_, args); }
  void Sample(const SampleArgs& args) override { cuda::Sample(stream_, args); }
  void LogProbs(const LogProbsArgs& args) override { cuda::LogProbs(stream_, args); }
  void Feed(const FeedArgs& args) override { cuda::Feed(stream_, args); }

  void AddNorm(const AddNormArgs& args) override { cuda::AddNorm(stream_, args); }
  void PrepareQkv(const PrepareQkvArgs& args) override { cuda::PrepareQkv(stream_, args); }
  void ProjectQkv(const ProjectQkvArgs& args) override {
    gemms_.Run(GemmOf(args.projection), args.prepare);
  }
  void FusedRouter(const FusedRouterArgs& args) override { cuda::FusedRouter(stream_, args); }
  void BlockMatMul(const BlockMatMulArgs& args) override {
    gemms_.Run({.x = args.x,
                .weight = args.weight,
                .out = args.out,
                .diagonal = {args.weight.groups, args.x_step, args.out_step}});
  }

 private:
  std::unique_ptr<Gpu> gpu_;
  Buffer pinned_;
  Buffer workspace_;
  Staging staging_;
  KernelProfile profile_;
  Stream stream_;
  Gemms gemms_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::unique_ptr<Gpu> device) {
  LS_RETURN_IF_ERROR(Finish(*device));
  const DeviceInfo& info = device->Info();
  if (info.major < 8) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s has compute capability %d.%d, and bf16 tensor cores need 8.0 or more",
                        info.name, info.major, info.minor));
  }
  Buffer pinned(device->AllocatePinned(Staging::kBytes),
                [owner = device.get()](void* freed) { owner->FreePinned(freed); });
  if (pinned == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot pin %d bytes of host memory for CUDA", Staging::kBytes));
  }
  LS_ASSIGN_OR_RETURN(Buffer workspace, AllocateOn(*device, WorkspaceLayout(info).bytes()));
  return std::make_unique<DeviceBackend>(std::move(device), std::move(pinned),
                                         std::move(workspace));
}

}  // namespace lockstep::cuda
