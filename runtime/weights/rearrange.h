// Where the units of a slot go on one rank: all of them or its share, in the order that the kernels
// read. A unit is a matrix's row or an array's element.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/weights/tensor_table.h"

namespace lockstep {

// Units that land side by side. In the slot they are whole runs of `length`, `stride` apart.
struct Move {
  int from = 0;
  int count = 0;
  int length = count;
  int stride = length;

  Weight weight;  // of a kMatrix
  int group = 0;
  int to = 0;               // a row of that group, or an element of the slot's array
  bool transposed = false;  // The units are all the columns of the group.

  // The slot's unit that lands `i` after `to`.
  int Source(int i) const { return from + i / length * stride + i % length; }
  // For a weight that is kept quantised, which a single move of the whole slot fills: the slot's
  // row of scales that is the weight's row `i` of them.
  int ScaleSource(const Slot& slot, int i) const {
    return Source(i * weight.quantization.block_rows) / slot.stored.block_rows;
  }
};

// Of whole rounds of the slot's units. The destinations are those of the rank whose slot it is.
std::vector<Move> MovesOf(const Slot& slot, int tp_rank, Shard units);
inline std::vector<Move> MovesOf(const Slot& slot, int tp_rank) {
  return MovesOf(slot, tp_rank, {0, slot.units()});
}

// A move's units, side by side. `bytes` begin at unit `first` of the slot, and `room` is scratch.
std::byte* Collect(const Move& move, std::byte* bytes, int first, int64_t unit_bytes,
                   std::vector<std::byte>& room);

// `from` is [rows, cols], with elements of 2 or 4 bytes.
void Transpose(const std::byte* from, int rows, int cols, int element_bytes, std::byte* to);

}  // namespace lockstep
