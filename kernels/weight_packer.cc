#include "kernels/weight_packer.h"

#include <algorithm>
#include <vector>

namespace lockstep {

void WeightPacker::FillWeight(const Weight& weight, int group, int first_row, int rows,
                              const UniformNoise& noise) {
  constexpr int kPieceRows = 64;
  std::vector<float> storage(static_cast<size_t>(kPieceRows) * weight.cols);
  for (int first = 0; first < rows; first += kPieceRows) {
    const Matrix piece = Matrix::Dense(storage.data(), weight.dtype,
                                       std::min(kPieceRows, rows - first), weight.cols);
    noise.Fill(piece, first);
    WriteWeight(weight, group, first_row + first, piece);
  }
}

}  // namespace lockstep
