// Typed, non-owning views of a backend's memory. Only that backend may dereference them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/numerics.h"
#include "kernels/quantization.h"

namespace lockstep {

inline constexpr int32_t kNoRow = -1;

LS_HOST_DEVICE constexpr int CeilDiv(int count, int size) { return (count + size - 1) / size; }

enum class DType : uint8_t { kBf16, kF32 };

LS_HOST_DEVICE int SizeOf(DType dtype) { return dtype == DType::kBf16 ? 2 : 4; }

// B(x): rounds to `dtype`, to nearest even.
LS_HOST_DEVICE float RoundTo(DType dtype, float x) {
  return dtype == DType::kBf16 ? RoundToBf16(x) : x;
}

// Row-major, with `stride` elements from one row to the next.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kBf16;
  int rows = 0;
  int cols = 0;
  int64_t stride = 0;

  static LS_HOST_DEVICE Matrix Dense(void* data, DType dtype, int rows, int cols) {
    return {data, dtype, rows, cols, cols};
  }

  LS_HOST_DEVICE void* Address(int64_t row, int col = 0) const {
    return static_cast<char*>(data) + (row * stride + col) * SizeOf(dtype);
  }
  LS_HOST_DEVICE Matrix Rows(int first, int count) const {
    return {Address(first), dtype, count, cols, stride};
  }
  LS_HOST_DEVICE Matrix Cols(int first, int count) const {
    return {Address(0, first), dtype, rows, count, stride};
  }

  LS_HOST_DEVICE float Get(int64_t row, int col) const {
    const void* at = Address(row, col);
    return dtype == DType::kBf16 ? ToFloat(*static_cast<const Bf16*>(at))
                                 : *static_cast<const float*>(at);
  }
  // Storing is a rounding point: it stores B(value).
  LS_HOST_DEVICE void Set(int64_t row, int col, float value) const {
    void* at = Address(row, col);
    if (dtype == DType::kBf16) {
      *static_cast<Bf16*>(at) = ToBf16(value);
    } else {
      *static_cast<float*>(at) = value;
    }
  }
};

// `groups` matrices of [rows = outputs, cols = inputs]: one for a dense layer, one an expert.
struct Weight {
  void* data = nullptr;
  DType dtype = DType::kBf16;
  int groups = 1;
  int rows = 0;
  int cols = 0;
  int64_t group_stride = 0;  // in elements
  // False: each matrix is plain row-major, as a trainer holds it. True: it has the backend's own
  // layout (WeightPacker::PackedSize). Both give the same bits.
  bool packed = false;
  // A quantised weight is packed and stands for bf16, in whose elements `group_stride` counts. Only
  // MatMul and GatedMatMul take one.
  Quantization quantization;

  LS_HOST_DEVICE void* GroupData(int group) const {
    return static_cast<char*>(data) + group * group_stride * SizeOf(dtype);
  }
  LS_HOST_DEVICE Weight Single(int group) const {
    return {GroupData(group), dtype, 1, rows, cols, group_stride, packed, quantization};
  }
  // For row-major layouts only.
  LS_HOST_DEVICE Matrix Group(int group) const {
    return Matrix::Dense(GroupData(group), dtype, rows, cols);
  }
};

}  // namespace lockstep
