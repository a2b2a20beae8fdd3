#include "kernels/cuda/gemm_tiles.h"

#include <algorithm>
#include <cmath>

namespace lockstep::cuda {
namespace {

int RowGroupsOf(const Gemm& gemm) {
  return gemm.groups.offsets != nullptr ? gemm.weight.groups : 1;
}

GemmGrid GridOver(int rows, const Gemm& gemm, GemmTile tile) {
  // At worst, every group that has rows ends in a tile with one.
  const int groups = std::min(RowGroupsOf(gemm), rows);
  return {groups + (rows - groups) / tile.rows,
          CeilDiv(gemm.weight.rows, gemm.gated() ? tile.cols / 2 : tile.cols)};
}

// An expert's second tile of rows reads its weights again. Its rows are about Poisson's, so this is
// the mean and two standard deviations.
int RowsToHold(const Gemm& gemm) {
  const int mean = MeanRows(gemm);
  return RowGroupsOf(gemm) > 1 ? mean + static_cast<int>(2 * std::sqrt(mean)) : mean;
}

}  // namespace

GemmGrid GridOf(const Gemm& gemm, GemmTile tile) { return GridOver(gemm.out.rows, gemm, tile); }

int ExpectedRows(const Gemm& gemm) {
  return gemm.groups.expected_rows > 0 ? gemm.groups.expected_rows : gemm.out.rows;
}

int MeanRows(const Gemm& gemm) { return CeilDiv(ExpectedRows(gemm), RowGroupsOf(gemm)); }

GemmTile DefaultTile(const Stream& stream, const Gemm& gemm) {
  const auto fills_the_gpu = [&](GemmTile tile) {
    const GemmGrid grid = GridOver(ExpectedRows(gemm), gemm, tile);
    return int64_t{grid.row_tiles} * grid.col_tiles * gemm.diagonal.groups >=
           stream.multiprocessors() * 3 / 4;
  };
  const std::span<const GemmTile> tiles = TilesFor(gemm.weight.quantization.encoding);
  size_t index = tiles.size() - 1;
  for (; tiles[index].rows > tiles[0].rows; --index) {
    // With 64 rows to a tile, the tensor cores are the limit and empty rows cost time.
    const int smaller = tiles[index - 1].rows;
    const int rows = smaller >= 64 ? MeanRows(gemm) : RowsToHold(gemm);
    if (rows > smaller && fills_the_gpu(tiles[index])) return tiles[index];
  }
  // The narrowest tile takes K in slices of 256, and gains nothing where there is not even one.
  return gemm.weight.cols < 256 || fills_the_gpu(tiles[index]) ? tiles[index] : tiles[0];
}

}  // namespace lockstep::cuda
