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

using GemmChoices = std::map<GemmShape, std::map<int, GemmChoice>>;

// A bf16 GEMM by our kernel with that tile.
void GemmByTile(Stream& stream, const Gemm& gemm, GemmTile tile);
// False if the library refuses, or the operands are not as it needs them.
bool GemmByLibrary(Stream& stream, const Gemm& gemm, const LibraryKernel& kernel);

// Sends each GEMM to the kernel that was chosen for it. The stream must outlive it.
class Gemms {
 public:
  explicit Gemms(Stream& stream) : stream_(stream) {}

  void Choose(GemmChoices choices) { choices_ = std::move(choices); }

  void Run(const Gemm& gemm);
  // A dense GEMM, and then PrepareQkv on its result.
  void Run(const Gemm& gemm, const PrepareQkvArgs& prepare);

 private:
  GemmTile TileFor(const Gemm& gemm) const;
  // Gives the library as many of the first rows as it may have, and returns the rest.
  Gemm RunLibrary(Gemm gemm);
  void RunOurs(const Gemm& gemm);

  Stream& stream_;
  GemmChoices choices_;
};

}  // namespace lockstep::cuda
