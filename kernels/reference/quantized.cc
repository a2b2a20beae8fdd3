// A quantised matrix is its scales, and then its codes, both row-major.

#include <algorithm>

#include "kernels/reference/reference.h"

namespace lockstep {
namespace {

int64_t ScaleCount(int rows, int cols, Quantization quantization) {
  return int64_t{quantization.ScaleRows(rows)} * quantization.ScaleCols(cols);
}

float* ScalesOf(const Weight& weight, int group) {
  return static_cast<float*>(weight.GroupData(group));
}

uint8_t* CodesOf(const Weight& weight, int group, int64_t row) {
  float* end = ScalesOf(weight, group) + ScaleCount(weight.rows, weight.cols, weight.quantization);
  return reinterpret_cast<uint8_t*>(end) + row * weight.quantization.CodeBytes(weight.cols);
}

}  // namespace

int64_t ReferencePacker::QuantizedSize(int rows, int cols, Quantization quantization) const {
  const int64_t code_words = (int64_t{rows} * quantization.CodeBytes(cols) + 3) / 4;
  return 2 * (ScaleCount(rows, cols, quantization) + code_words);
}

void ReferencePacker::WriteCodes(const Weight& weight, int group, int first_row, int rows,
                                 const uint8_t* codes) {
  std::copy_n(codes, int64_t{rows} * weight.quantization.CodeBytes(weight.cols),
              CodesOf(weight, group, first_row));
}

void ReferencePacker::WriteScales(const Weight& weight, int group, const float* scales) {
  std::copy_n(scales, ScaleCount(weight.rows, weight.cols, weight.quantization),
              ScalesOf(weight, group));
}

std::vector<Bf16> ReferencePacker::Dequantized(const Weight& weight, int group) {
  const Quantization& blocks = weight.quantization;
  std::vector<Bf16> values;
  for (int row = 0; row < weight.rows; ++row) {
    const uint8_t* codes = CodesOf(weight, group, row);
    const float* scales =
        ScalesOf(weight, group) + int64_t{row / blocks.block_rows} * blocks.ScaleCols(weight.cols);
    for (int col = 0; col < weight.cols; ++col) {
      values.push_back(Dequantize(blocks.encoding, codes, col, scales[col / blocks.block_cols]));
    }
  }
  return values;
}

}  // namespace lockstep
