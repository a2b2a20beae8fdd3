// Four neighbouring elements of a row: the unit in which kernels read and write a Matrix.
#pragma once

#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/cuda/warp.cuh"
#include "kernels/views.h"

namespace lockstep::cuda {

inline constexpr int kQuad = 4;

struct alignas(16) Quad {
  float values[kQuad];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

struct alignas(8) Bf16Quad {
  uint32_t low;
  uint32_t high;
};

__device__ __forceinline__ Bf16Quad Narrow(const Quad& quad) {
  return {PackBf16(quad[0], quad[1]), PackBf16(quad[2], quad[3])};
}
__device__ __forceinline__ Quad Widen(Bf16Quad pairs) {
  return {FloatOf(pairs.low << 16), FloatOf(pairs.low & 0xffff0000u), FloatOf(pairs.high << 16),
          FloatOf(pairs.high & 0xffff0000u)};
}

// RoundTo of each element, in a quarter of the instructions.
__device__ __forceinline__ Quad Rounded(DType dtype, const Quad& quad) {
  return dtype == DType::kBf16 ? Widen(Narrow(quad)) : quad;
}

template <typename T>
inline constexpr DType kTypeOf = sizeof(T) == sizeof(Bf16) ? DType::kBf16 : DType::kF32;

// Element by element.
__device__ __forceinline__ Quad operator+(const Quad& a, const Quad& b) {
  return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
}
__device__ __forceinline__ Quad operator-(const Quad& a, const Quad& b) {
  return {a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]};
}
__device__ __forceinline__ Quad operator*(const Quad& a, const Quad& b) {
  return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
}
__device__ __forceinline__ Quad operator*(const Quad& a, float b) { return a * Quad{b, b, b, b}; }

// These four require an address that is aligned to the quad.
__device__ __forceinline__ Quad LoadWholeQuad(const float* at) {
  return *reinterpret_cast<const Quad*>(at);
}
__device__ __forceinline__ Quad LoadWholeQuad(const Bf16* at) {
  return Widen(*reinterpret_cast<const Bf16Quad*>(at));
}
__device__ __forceinline__ void StoreWholeQuad(float* at, const Quad& quad) {
  *reinterpret_cast<Quad*>(at) = quad;
}
__device__ __forceinline__ void StoreWholeQuad(Bf16* at, const Quad& quad) {
  *reinterpret_cast<Bf16Quad*>(at) = Narrow(quad);
}

// Rows over a vocabulary may have any length and start anywhere. All others pass this test.
__device__ __forceinline__ bool IsWholeQuad(const void* at, DType dtype, int count) {
  return count >= kQuad && (reinterpret_cast<uintptr_t>(at) & (kQuad * SizeOf(dtype) - 1)) == 0;
}

// The elements from `col` on. Those from column `end` on are not read, and come as zeros.
__device__ __forceinline__ Quad LoadQuad(const Matrix& matrix, int row, int col, int end) {
  const void* at = matrix.Address(row, col);
  if (IsWholeQuad(at, matrix.dtype, end - col)) {
    return matrix.dtype == DType::kBf16 ? LoadWholeQuad(static_cast<const Bf16*>(at))
                                        : LoadWholeQuad(static_cast<const float*>(at));
  }
  Quad quad;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) quad[i] = col + i < end ? matrix.Get(row, col + i) : 0.0f;
  return quad;
}

// The same, from a vector of fp32.
__device__ __forceinline__ Quad LoadQuad(const float* vector, int col, int end) {
  return LoadQuad(Matrix::Dense(const_cast<float*>(vector), DType::kF32, 1, end), 0, col, end);
}

// Stores B(quad) from `col` on, short of column `end`.
__device__ __forceinline__ void StoreQuad(const Matrix& matrix, int row, int col, int end,
                                          const Quad& quad) {
  void* at = matrix.Address(row, col);
  if (!IsWholeQuad(at, matrix.dtype, end - col)) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (col + i < end) matrix.Set(row, col + i, quad[i]);
    }
  } else if (matrix.dtype == DType::kF32) {
    StoreWholeQuad(static_cast<float*>(at), quad);
  } else {
    StoreWholeQuad(static_cast<Bf16*>(at), quad);
  }
}

// A chain of fused multiply-adds from +0.
__device__ __forceinline__ float Dot(const Quad* a, const Quad* b, int quads) {
  float sum = 0;
  for (int quad = 0; quad < quads; ++quad) {
    const Quad x = a[quad];
    const Quad y = b[quad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sum = fmaf(x[i], y[i], sum);
  }
  return sum;
}

// A thread for every quad of every row. blockIdx.x is the row, and QuadOfThread the quad.
inline LaunchShape QuadGrid(int rows, int quads) {
  const int threads = ThreadsFor(quads, kWarpSize, /*max_warps=*/8);
  return {.blocks = rows, .blocks_y = CeilDiv(quads, threads), .threads = threads};
}

__device__ __forceinline__ int QuadOfThread() {
  return static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
}

}  // namespace lockstep::cuda
