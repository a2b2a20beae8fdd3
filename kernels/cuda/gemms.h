// Sends each GEMM op to the kernel that was chosen for it.
#pragma once

#include <map>
#include <optional>

#include "kernels/cuda/kernels.h"
#include "kernels/tuning.h"

namespace lockstep::cuda {

// What a GEMM of some shape takes at one number of rows, in place of its default tile.
struct GemmChoice {
  // It also serves fewer rows, down to the next smaller number that has a choice.
  std::optional<GemmTile> tile;
  // Nothing promises cuBLASLt's order of summation, so an algorithm runs only at the very number of
  // rows at which it gave our bits. May be null.
  LibraryKernel library;
};

struct GemmChoices {
  using ByRows = std::map<int, GemmChoice>;

  std::map<GemmShape, ByRows> by_shape;
};

// A bf16 GEMM by our kernel with that tile.
void GemmByTile(Stream& stream, const Gemm& gemm, GemmTile tile);
// The same and then PrepareQkv, in one launch where the tile can.
void QkvByTile(Stream& stream, const Gemm& gemm, GemmTile tile, const PrepareQkvArgs& prepare);
// False if the library refuses, or the operands are not as it needs them.
bool GemmByLibrary(Stream& stream, const Gemm& gemm, const LibraryKernel& kernel);

}  // namespace lockstep::cuda
