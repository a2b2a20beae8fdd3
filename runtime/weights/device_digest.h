// Digests of weights that are in a GPU's memory.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "kernels/weight_copier.h"

namespace lockstep {

struct MatrixDigest {
  std::array<unsigned char, 16> digest{};  // Hasher's, of the served values
  bool finite = false;                     // all of them

  bool operator==(const MatrixDigest&) const = default;
};

// It waits for the device once, unless there are no matrices.
absl::StatusOr<std::vector<MatrixDigest>> DigestOnDevice(Device& device, WeightCopier& copier,
                                                         std::span<const StoredMatrix> matrices);

}  // namespace lockstep
