// Weights that stay in 8 or 4 bits. Each stands for one bf16 value, and a GEMM by them gives the
// bits of a GEMM by those values.
#pragma once

#include <cstdint>

#include "kernels/numerics.h"

namespace lockstep {

enum class Encoding : uint8_t {
  kNone,
  kE4m3,  // FP8 without infinities, a byte each, with any fp32 scales
  kE2m1,  // MXFP4: two to a byte, the low half first, with scales that E8M0 can hold
};

inline constexpr int kMxBlock = 32;

// A block of weights shares a scale, and the last blocks may be partial. `block_cols` is a multiple
// of kMxBlock, or the whole row. kE2m1 has blocks of 1 by kMxBlock, and no partial ones.
struct Quantization {
  Encoding encoding = Encoding::kNone;
  int block_rows = 0;
  int block_cols = 0;

  bool operator==(const Quantization&) const = default;
  LS_HOST_DEVICE bool enabled() const { return encoding != Encoding::kNone; }
  LS_HOST_DEVICE int CodeBytes(int cols) const {
    return encoding == Encoding::kE2m1 ? cols / 2 : cols;
  }
  LS_HOST_DEVICE int ScaleRows(int rows) const { return (rows + block_rows - 1) / block_rows; }
  LS_HOST_DEVICE int ScaleCols(int cols) const { return (cols + block_cols - 1) / block_cols; }
};

// With the fields moved into place, only the exponent's bias is off, for subnormals too.
LS_HOST_DEVICE float E4m3ToFloat(uint8_t code) {
  if ((code & 0x7fu) == 0x7fu) return FloatOf(0x7fc00000u);
  return FloatOf((code & 0x80u) << 24 | (code & 0x7fu) << 20) * 0x1p120f;
}

LS_HOST_DEVICE float E2m1ToFloat(uint8_t code) {
  return FloatOf((code & 8u) << 28 | (code & 7u) << 22) * 0x1p126f;
}

// 2^(byte - 127), or NaN for 255. The exponent field of the result is the byte.
LS_HOST_DEVICE float E8m0ToFloat(uint8_t byte) {
  return FloatOf(uint32_t{byte} << 23 | (byte == 0 || byte == 255 ? 0x400000u : 0u));
}

// The weight in column `col` of a row of codes. The product is rounded to fp32, and then to bf16.
LS_HOST_DEVICE Bf16 Dequantize(Encoding encoding, const uint8_t* codes, int col, float scale) {
  const float value = encoding == Encoding::kE4m3 ? E4m3ToFloat(codes[col])
                                                  : E2m1ToFloat(codes[col / 2] >> (col % 2 * 4));
  return ToBf16(value * scale);
}

}  // namespace lockstep
