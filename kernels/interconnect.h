// How a GPU shares memory with other processes. A failure here leaves the device usable.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/collectives.h"
#include "kernels/device.h"

namespace lockstep {

class WeightCopier;

// Device memory as another process on the host may name it.
struct ExportedBuffer {
  std::string handle;  // of the whole allocation
  size_t offset = 0;
};

struct ImportedBuffer {
  Buffer memory;
  size_t bytes = 0;
};

class Interconnect {
 public:
  virtual ~Interconnect() = default;

  // CUDA's interprocess handles.
  virtual absl::StatusOr<ExportedBuffer> Export(const void* device, size_t bytes) = 0;
  virtual absl::StatusOr<ImportedBuffer> Import(const std::string& handle) = 0;
  // For the weights that arrive through a handle or a broadcast.
  virtual WeightCopier& copier() = 0;

  // Why NCCL's library cannot be loaded, or OK. Any thread may ask.
  virtual absl::Status CheckNccl() = 0;
  // One rank makes the id, and all join with it. The group must not outlive the backend, nor be
  // outlived by a recording of its exchanges.
  virtual absl::StatusOr<std::string> NewNcclId() = 0;
  virtual absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(const NcclOptions& options) = 0;
};

}  // namespace lockstep
