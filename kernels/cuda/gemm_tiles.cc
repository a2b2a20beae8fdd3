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

std::span<const GemmTile> TilesOn(const Stream& stream, Encoding encoding) {
  const std::span<const GemmTile> tiles = TilesFor(encoding);
  return NeedsWgmma(tiles.back()) && !stream.has_wgmma() ? tiles.first(tiles.size() - 1) : tiles;
}

GemmTile DefaultTile(const Stream& stream, const Gemm& gemm, bool fuses) {
  const auto blocks_of = [&](GemmTile tile) {
    const GemmGrid grid = GridOver(ExpectedRows(gemm), gemm, tile);
    return int64_t{grid.row_tiles} * grid.col_tiles * gemm.diagonal.groups;
  };
  const auto fills_the_gpu = [&](GemmTile tile) {
    return blocks_of(tile) >= stream.multiprocessors() * 3 / 4;
  };
  std::span<const GemmTile> tiles = TilesOn(stream, gemm.weight.quantization.encoding);
  if (NeedsWgmma(tiles.back())) {
    // Its rows follow the GEMM's, so none are wasted. On an H100 it wins once its width and a slice
    // of K are filled, and tiles of 64 rows would occupy half of the SMs. With few rows,
    // dequantising MXFP4 holds it back.
    const int weight_rows = gemm.weight.rows * (gemm.gated() ? 2 : 1);
    const int few_rows = gemm.weight.quantization.encoding == Encoding::kE2m1 ? 48 : 16;
    if (!fuses && MeanRows(gemm) > few_rows && weight_rows >= tiles.back().cols &&
        gemm.weight.cols >= 64 &&
        blocks_of({64, tiles.back().cols}) >= stream.multiprocessors() / 2) {
      return tiles.back();
    }
    tiles = tiles.first(tiles.size() - 1);
  }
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
