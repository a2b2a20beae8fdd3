// Puts given bytes into the order that the kernels read, for tensors whose order is another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/weights/tensor_table.h"

namespace lockstep {

// The units that go to one place.
struct Dealt {
  const Weight& weight;
  int64_t first = 0;  // a row of the weight, or an element of the array
  int count = 0;
  std::byte* bytes = nullptr;
};

// Deals whole rounds of a slot's units out among its runs. They begin at unit `first`. A slot
// without runs has one place. `room` is scratch.
void Deal(const Slot& slot, int64_t first, std::span<std::byte> units, int64_t unit_bytes,
          std::vector<std::byte>& room, const std::function<void(const Dealt&)>& take);

// `from` is [rows, cols], with elements of 2 or 4 bytes.
void Transpose(const std::byte* from, int rows, int cols, int element_bytes, std::byte* to);

}  // namespace lockstep
