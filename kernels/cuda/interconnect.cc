#include "base/status.h"
#include "kernels/cuda/nccl_group.h"
#include "kernels/cuda/parts.h"
#include "kernels/weight_copier.h"

namespace lockstep::cuda {
namespace {

class CudaInterconnect final : public Interconnect {
 public:
  CudaInterconnect(Device& device, Stream& stream)
      : device_(device), gpu_(stream.gpu()), copier_(MakeWeightCopier(device, stream)) {}

  absl::StatusOr<ExportedBuffer> Export(const void* device, size_t bytes) override {
    const IpcMemory shared = gpu_.ExportMemory(device, bytes);
    if (!shared.error.empty()) return Invalid("cannot share this memory: %s", shared.error);
    const size_t offset = static_cast<const char*>(device) - static_cast<char*>(shared.base);
    return ExportedBuffer{shared.handle, offset};
  }

  absl::StatusOr<ImportedBuffer> Import(const std::string& handle) override {
    if (handle.size() != kIpcHandleBytes) {
      return Invalid("a CUDA IPC handle has %d bytes, not %d", kIpcHandleBytes, handle.size());
    }
    const IpcMemory shared = gpu_.OpenMemory(handle);
    if (!shared.error.empty()) return Invalid("cannot open the handle: %s", shared.error);
    return ImportedBuffer{Buffer(shared.base, [this](void* base) { gpu_.CloseMemory(base); }),
                          shared.bytes};
  }

  WeightCopier& copier() override { return *copier_; }

  absl::Status CheckNccl() override { return cuda::CheckNccl(gpu_); }
  absl::StatusOr<std::string> NewNcclId() override { return cuda::NewNcclId(gpu_); }
  absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(const NcclOptions& options) override {
    return cuda::JoinNccl(gpu_, device_, options);
  }

 private:
  Device& device_;
  Gpu& gpu_;
  const std::unique_ptr<WeightCopier> copier_;
};

}  // namespace

std::unique_ptr<Interconnect> MakeInterconnect(Device& device, Stream& stream) {
  return std::make_unique<CudaInterconnect>(device, stream);
}

}  // namespace lockstep::cuda
