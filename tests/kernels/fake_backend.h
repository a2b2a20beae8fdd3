// The reference backend, for tests that plant faults in it.
#pragma once

#include <climits>
#include <memory>
#include <optional>

#include "kernels/reference/reference.h"

namespace lockstep {

struct FakeDevice : HostDevice {
  std::string Description() const override { return "a test device"; }
  std::optional<DeviceMemory> Memory() const override { return memory; }
  bool Queues() const override { return queues; }
  void PreferLargeTiles(bool prefer) override { large_tiles = prefer; }
  absl::Status Synchronize() override { return fault; }
  absl::Status Fault() const override { return fault; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    if (!fault.ok()) return fault;
    if (--allocations_left < 0) return absl::ResourceExhaustedError("cannot allocate");
    return HostDevice::Allocate(bytes);
  }

  std::optional<DeviceMemory> memory;
  bool queues = false;
  bool large_tiles = false;
  int allocations_left = INT_MAX;
  absl::Status fault;  // As after a sticky CUDA error, every later allocation and wait fails.
};

// A test overrides some of these.
struct FakeOps : ReferenceOps {
  explicit FakeOps(Arithmetic arithmetic = Arithmetic::kHopper) : ReferenceOps(arithmetic) {}

  FakeDevice* device = nullptr;  // set by FakeBackend
};

class FakeBackend : public Backend {
 public:
  template <typename TestOps>
  explicit FakeBackend(TestOps test_ops)
      : Backend({std::make_unique<FakeDevice>(), std::make_unique<TestOps>(std::move(test_ops)),
                 std::make_unique<ReferencePacker>()}) {
    static_cast<TestOps&>(ops()).device = &fake_device();
  }

  FakeDevice& fake_device() { return static_cast<FakeDevice&>(device()); }
};

}  // namespace lockstep
