#pragma once

#include <string>
#include <utility>

#include "kernels/device.h"

namespace lockstep {

// The device of ops that run on the host, and have finished when they return. A subclass may
// override any method, to pose as another device.
class HostDevice : public Device {
 public:
  explicit HostDevice(std::string description = "the host")
      : description_(std::move(description)) {}

  std::string Description() const override { return description_; }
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

 private:
  std::string description_;
};

}  // namespace lockstep
