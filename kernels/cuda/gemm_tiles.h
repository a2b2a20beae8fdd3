// Which tile a GEMM takes if the tuner has not chosen one, and the grid that a tile gives it.
#pragma once

#include "kernels/cuda/kernels.h"

namespace lockstep::cuda {

struct GemmGrid {
  int row_tiles = 0;  // an upper bound, for a grouped GEMM
  int col_tiles = 0;
};

GemmGrid GridOf(const Gemm& gemm, GemmTile tile);

// The rows that the GEMM is likely to compute, and that one matrix of its weight is likely to have.
int ExpectedRows(const Gemm& gemm);
int MeanRows(const Gemm& gemm);

// Those of TilesFor that the stream's GPU can run.
std::span<const GemmTile> TilesOn(const Stream& stream, Encoding encoding);

// The largest tile that the rows can use and that leaves few SMs idle. If the launch `fuses`
// PrepareQkv, only the tuner may trade that for wgmma.
GemmTile DefaultTile(const Stream& stream, const Gemm& gemm, bool fuses);

}  // namespace lockstep::cuda
