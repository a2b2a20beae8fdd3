// Converts and hashes weights that are in a GPU's memory already, many in one launch. Its work is
// ordered with the backend's ops, and it neither waits nor allocates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/stored_matrix.h"
#include "kernels/xxh3.h"

namespace lockstep {

// `count` rows or elements, in runs of `length` that start `step` apart.
struct StridedUnits {
  int64_t first = 0;
  int count = 0;
  int length = 1;
  int step = 1;

  LS_HOST_DEVICE int64_t operator[](int i) const {
    return first + int64_t{i / length} * step + i % length;
  }
};

// Served values become consecutive rows of one matrix of a packed weight. A quantised weight takes
// the codes, and the scales of each of its blocks that starts in those rows.
struct RowCopy {
  StoredMatrix from;
  StridedUnits rows;
  Weight to;
  int group = 0;
  int first_row = 0;
  bool transposes = false;  // They become all of its columns instead.
};

// Served values become consecutive floats.
struct ElementCopy {
  StoredMatrix from;
  StridedUnits elements;
  float* to = nullptr;
  bool adds_one = false;
};

struct ByteCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t bytes = 0;
};

// They run in any order, so none may write what another reads or writes.
struct WeightCopies {
  std::vector<RowCopy> rows;
  std::vector<ElementCopy> elements;
  std::vector<ByteCopy> bytes;
};

class WeightCopier {
 public:
  virtual ~WeightCopier() = default;

  virtual void Copy(const WeightCopies& copies) = 0;
  // `states` is the host's, has one entry for each matrix, and is filled as by Device::Download.
  virtual void Accumulate(const xxh3::Keys& keys, std::span<const StoredMatrix> matrices,
                          std::span<xxh3::State> states) = 0;
};

}  // namespace lockstep
