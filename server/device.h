#pragma once

#include <memory>

#include "kernels/backend.h"
#include "runtime/spec/model_spec.h"
#include "server/api/options.h"

namespace lockstep {

struct OpenedDevice {
  std::unique_ptr<Backend> backend;
  Arithmetic arithmetic = Arithmetic::kUnknown;  // at the precision that was asked for
};

// Chooses a backend, runs its self-check, and logs what was chosen and why.
absl::StatusOr<OpenedDevice> OpenDevice(const ServerOptions& options, const ModelSpec& spec);

// For a dry run: a backend that sizes packed weights as a kind of device does, and opens none.
struct StandIn {
  std::unique_ptr<Backend> backend;
  bool gpu = false;
};

// `auto` means a GPU, so that one can be sized from a machine that has none. A model that no GPU
// takes is treated as OpenDevice would treat it on this machine.
absl::StatusOr<StandIn> MakeStandIn(DeviceChoice choice, const ModelSpec& spec);

}  // namespace lockstep
