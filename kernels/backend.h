// A device, and the ops, weight layout and interconnect that go with it.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/device.h"
#include "kernels/interconnect.h"
#include "kernels/ops.h"
#include "kernels/weight_packer.h"

namespace lockstep {

// How a bf16 dot product is added up: the one thing in which backends may differ.
enum class Arithmetic : uint8_t { kFma, kAmpere, kHopper, kUnknown };

constexpr const char* NameOf(Arithmetic arithmetic) {
  constexpr const char* kNames[] = {"fma", "ampere", "hopper", "unknown"};
  return kNames[static_cast<int>(arithmetic)];
}

// Owns its parts, and does nothing else. One thread at a time may use any of them.
class Backend {
 public:
  // The other parts may refer to the device, which outlives them.
  struct Parts {
    std::unique_ptr<Device> device;
    std::unique_ptr<Ops> ops;
    std::unique_ptr<WeightPacker> packer;
    std::unique_ptr<Interconnect> interconnect;  // null on a CPU
  };

  explicit Backend(Parts parts) : parts_(std::move(parts)) {}
  virtual ~Backend() = default;

  Ops& ops() { return *parts_.ops; }
  Device& device() { return *parts_.device; }
  const Device& device() const { return *parts_.device; }
  WeightPacker& packer() { return *parts_.packer; }
  const WeightPacker& packer() const { return *parts_.packer; }

  // Fails on a CPU, with an error that names the `use`.
  absl::StatusOr<Interconnect*> interconnect(const char* use = "NCCL") {
    if (parts_.interconnect != nullptr) return parts_.interconnect.get();
    return absl::FailedPreconditionError(
        absl::StrCat(use, " needs a GPU, and this device is a CPU"));
  }
  // Why it cannot join an NCCL group, or OK.
  absl::Status CheckNccl() {
    const absl::StatusOr<Interconnect*> found = interconnect();
    return found.ok() ? (*found)->CheckNccl() : found.status();
  }

 private:
  Parts parts_;
};

}  // namespace lockstep
