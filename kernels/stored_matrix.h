// Weights in a backend's memory, in the form in which a checkpoint or a trainer gives them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/views.h"

namespace lockstep {

enum class StoredType : uint8_t { kBf16, kF16, kF32, kI32, kI64, kE4m3, kE8m0, kI8, kU8 };

LS_HOST_DEVICE int SizeOf(StoredType type) {
  if (type == StoredType::kBf16 || type == StoredType::kF16) return 2;
  if (type == StoredType::kF32 || type == StoredType::kI32) return 4;
  return type == StoredType::kI64 ? 8 : 1;
}

// In a matrix, such bytes mean nothing without scales.
LS_HOST_DEVICE bool HoldsCodes(StoredType type) { return SizeOf(type) == 1; }

LS_HOST_DEVICE float HalfToFloat(uint16_t half) {
  const uint32_t magnitude = half & 0x7fffu;
  // With the fields moved into place, only the exponent's bias is off, for subnormals too.
  const float value = magnitude >= 0x7c00u ? FloatOf(magnitude << 13 | 0x7f800000u)
                                           : FloatOf(magnitude << 13) * 0x1p112f;
  return (half & 0x8000u) != 0 ? -value : value;
}

// Floats, or codes with scales, at any alignment. Its *served values* are those that it stands for,
// rounded to nearest even in the type `served`, in row-major order.
struct StoredMatrix {
  const std::byte* data = nullptr;
  StoredType type = StoredType::kBf16;
  DType served = DType::kBf16;
  int64_t rows = 0;
  int cols = 0;             // a multiple of 16, if it is transposed or holds codes
  int first_row = 0;        // `data` starts with this row, and the earlier ones cannot be read
  bool transposed = false;  // `data` is [cols, rows], and whole. Codes never are.

  // For codes. These are the scales of all rows. Single bytes are E8M0.
  StoredType scale_type = StoredType::kF32;
  Quantization blocks;
  const std::byte* scales = nullptr;

  LS_HOST_DEVICE int64_t ServedBytes() const { return rows * cols * SizeOf(served); }
};

}  // namespace lockstep
