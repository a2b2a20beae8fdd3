// The sequences and caches of the cases for sparse_ops.h.
#pragma once

#include <string>

#include "kernels/check/rig.h"

namespace lockstep::check {

// A sequence of `keys` tokens, whose last `queries` are in the batch.
struct Sequence {
  int queries;
  int keys;
};

struct BlockLayout {
  struct Token {
    int sequence;
    int position;
  };
  // The entries of its sequence that a row of the batch may read.
  using Seen = std::function<std::vector<int>(int row)>;

  std::vector<Sequence> sequences;
  int block_size = 0;  // 0: as a trainer packs them, back to back with a KV block each
  int max_length = 0;  // 0: the least that will do

  int rows() const;
  Token At(int row) const;
  std::string Name() const;

  Places PlacesOf(Rig& rig, RowRange rows) const;
  // Holds Entry(values) for the entries that those rows see. All others are NaN, and the
  // block table is wild for blocks with none. An entry's place does not depend on `rows`.
  PagedRows Cache(Rig& rig, RowRange rows, const Seen& seen, int ratio, int cols, DType dtype,
                  const Values& values) const;
  // The row of a cache's `values` that an entry holds.
  static int Entry(int sequence, int entry) { return sequence * (1 << 20) + entry; }
};

// first, first + 1, ..., end - 1, without the negative ones.
std::vector<int> Interval(int first, int end);

}  // namespace lockstep::check
