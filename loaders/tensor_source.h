// Named tensors and their bytes: a checkpoint on disk, or an update as it arrives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace lockstep {

struct StoredTensor {
  std::string dtype;  // as safetensors spells it: "BF16", "F16", "F32", "I64", ...
  std::vector<int64_t> shape;
  int64_t bytes = 0;
  // Reading in the order of these two goes forward through the source.
  int shard = 0;
  int64_t file_offset = 0;
};

using TensorMap = std::map<std::string, StoredTensor, std::less<>>;

class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual const TensorMap& tensors() const = 0;
  // True if no read may start before the end of an earlier one.
  virtual bool sequential() const { return false; }

  // Fills `out` with the bytes of one of tensors(), from `offset` on. The range must lie within it.
  virtual absl::Status Read(const StoredTensor& tensor, int64_t offset,
                            std::span<std::byte> out) const = 0;
  // Where one of tensors() lies for as long as the source lasts, if that is in the memory of this
  // rank's GPU. Otherwise null.
  virtual const std::byte* DeviceAddress(const StoredTensor& /*tensor*/) const { return nullptr; }
  // After the last read. Fails if the source turns out to have been incomplete or corrupt, or to
  // have changed. One that is not sequential may then be read and finished again.
  virtual absl::Status Finish() const { return absl::OkStatus(); }
};

}  // namespace lockstep
