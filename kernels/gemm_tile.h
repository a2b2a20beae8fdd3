#pragma once

#include <compare>
#include <span>
#include <string>

#include "kernels/quantization.h"

namespace lockstep {

// The rows and columns of a GEMM's output that one block of a GPU computes. It moves no bit.
struct GemmTile {
  int rows = 0;
  int cols = 0;

  auto operator<=>(const GemmTile&) const = default;
  std::string Name() const { return std::to_string(rows) + "x" + std::to_string(cols); }
};

// Only Hopper has these. Their rows are a bound: they take any multiple of 16 up to it. The second
// leaves registers for dequantising.
inline constexpr GemmTile kWgmmaTile = {192, 256};
inline constexpr GemmTile kQuantizedWgmmaTile = {176, 256};

inline bool NeedsWgmma(GemmTile tile) { return tile == kWgmmaTile || tile == kQuantizedWgmmaTile; }

// The tiles that have kernels, from the smallest.
inline constexpr GemmTile kBf16Tiles[] = {{16, 16}, {16, 64},   {32, 64},
                                          {64, 64}, {128, 128}, kWgmmaTile};
inline constexpr GemmTile kQuantizedTiles[] = {{16, 64}, {32, 64}, {64, 128}, kQuantizedWgmmaTile};

inline std::span<const GemmTile> TilesFor(Encoding encoding) {
  if (encoding == Encoding::kNone) return kBf16Tiles;
  return kQuantizedTiles;
}

}  // namespace lockstep
