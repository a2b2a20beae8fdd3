#include "runtime/weights/rearrange.h"

#include <algorithm>
#include <cstring>

namespace lockstep {
namespace {

template <size_t kBytes>
void TransposeInTiles(const std::byte* from, int64_t rows, int64_t cols, std::byte* to) {
  constexpr int64_t kTile = 32;
  for (int64_t left = 0; left < cols; left += kTile) {
    for (int64_t top = 0; top < rows; top += kTile) {
      for (int64_t col = left; col < std::min(left + kTile, cols); ++col) {
        for (int64_t row = top; row < std::min(top + kTile, rows); ++row) {
          std::memcpy(to + (col * rows + row) * kBytes, from + (row * cols + col) * kBytes, kBytes);
        }
      }
    }
  }
}

}  // namespace

void Deal(const Slot& slot, int64_t first, std::span<std::byte> units, int64_t unit_bytes,
          std::vector<std::byte>& room, const std::function<void(const Dealt&)>& take) {
  const auto count = static_cast<int>(std::ssize(units) / unit_bytes);
  if (slot.runs.empty()) return take({slot.weight, slot.first_row + first, count, units.data()});
  const int round = slot.round(), rounds = count / round;
  const std::byte* start = units.data();
  for (const Slot::Run& run : slot.runs) {
    const int64_t bytes = run.length * unit_bytes;
    room.resize(rounds * bytes);
    for (int64_t i = 0; i < rounds; ++i) {
      std::copy_n(start + i * round * unit_bytes, bytes, &room[i * bytes]);
    }
    take({slot.WeightOf(run), run.first + first / round * run.length, rounds * run.length,
          room.data()});
    start += bytes;
  }
}

void Transpose(const std::byte* from, int rows, int cols, int element_bytes, std::byte* to) {
  (element_bytes == 2 ? TransposeInTiles<2> : TransposeInTiles<4>)(from, rows, cols, to);
}

}  // namespace lockstep
