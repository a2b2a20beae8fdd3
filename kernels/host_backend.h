#pragma once

#include "kernels/backend.h"

namespace lockstep {

// The memory side of a backend that runs on the host, and has finished an op when it returns.
class HostBackend : public Backend {
 public:
  ShapeLimits Limits() const override { return {}; }
  std::optional<DeviceMemory> Memory() const override { return std::nullopt; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override;
  void Upload(void* device, const void* host, size_t bytes) override;
  void Download(void* host, const void* device, size_t bytes) override;
  absl::Status Synchronize() override { return absl::OkStatus(); }
  absl::Status Fault() const override { return absl::OkStatus(); }
  bool Queues() const override { return false; }
  Fence Mark() override { return 0; }
  absl::Status Await(Fence) override { return Synchronize(); }
  std::function<void()> Record(std::function<void()> ops) override { return ops; }
  absl::StatusOr<ExportedBuffer> Export(const void*, size_t) override {
    return NeedsGpu("CUDA IPC");
  }
  absl::StatusOr<ImportedBuffer> Import(const std::string&) override {
    return NeedsGpu("CUDA IPC");
  }
  absl::StatusOr<std::string> NewNcclId() override { return NeedsGpu("NCCL"); }
  absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(const NcclOptions&) override {
    return NeedsGpu("NCCL");
  }

  void FillWeight(const Weight& weight, int group, int first_row, int rows,
                  const UniformNoise& noise) override;
  void LookUp(const LookUpArgs& args) override;
  void Feed(const FeedArgs& args) override;

 private:
  static absl::Status NeedsGpu(const std::string& what) {
    return absl::FailedPreconditionError(what + " needs a GPU, and this device is a CPU");
  }
};

}  // namespace lockstep
