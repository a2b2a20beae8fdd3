// Reads the served values of a StoredMatrix. `first` counts them in row-major order.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cuda/shared_tile.cuh"
#include "kernels/stored_matrix.h"

namespace lockstep::cuda {

template <int kCount>
struct Floats {
  float values[kCount];
};

__device__ __forceinline__ bool IsAligned(const void* address, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

// The branches lie outside the loops, so that all loads are in flight together.
template <typename Bits, int kCount>
__device__ __forceinline__ void Gather(const std::byte* from, int64_t step,
                                       uint32_t (&bits)[kCount]) {
  if (IsAligned(from, sizeof(Bits))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits[i] = reinterpret_cast<const Bits*>(from)[i * step];
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(from) + i * step * sizeof(Bits);
    bits[i] = 0;
#pragma unroll
    for (unsigned at = 0; at < sizeof(Bits); ++at) bits[i] |= uint32_t{bytes[at]} << (8 * at);
  }
}

// Every `step`th float of an array, from the one at `index`.
template <int kCount>
__device__ __forceinline__ Floats<kCount> LoadFloats(const std::byte* data, StoredType type,
                                                     int64_t index, int64_t step) {
  uint32_t bits[kCount];
  if (type == StoredType::kF32) {
    Gather<uint32_t>(data + 4 * index, step, bits);
  } else {
    Gather<uint16_t>(data + 2 * index, step, bits);
  }
  Floats<kCount> floats;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    floats.values[i] = type == StoredType::kF16
                           ? HalfToFloat(static_cast<uint16_t>(bits[i]))
                           : FloatOf(type == StoredType::kF32 ? bits[i] : bits[i] << 16);
  }
  return floats;
}

// That of the row's `block`th block.
__device__ __forceinline__ float LoadScale(const StoredMatrix& from, int row, int block) {
  const int64_t index =
      int64_t{row / from.blocks.block_rows} * from.blocks.ScaleCols(from.cols) + block;
  if (HoldsCodes(from.scale_type)) return E8m0ToFloat(static_cast<uint8_t>(from.scales[index]));
  return LoadFloats<1>(from.scales, from.scale_type, index, 1).values[0];
}

__device__ __forceinline__ const std::byte* CodesOfRow(const StoredMatrix& from, int64_t row) {
  return from.data + (row - from.first_row) * from.blocks.CodeBytes(from.cols);
}

// Before they are rounded. Unless they are plain floats, `first` must be a multiple of kCount.
template <int kCount>
__device__ __forceinline__ Floats<kCount> LoadValues(const StoredMatrix& from, int64_t first) {
  if (!from.transposed && !HoldsCodes(from.type)) {
    return LoadFloats<kCount>(from.data, from.type, first - int64_t{from.first_row} * from.cols, 1);
  }
  const int row = static_cast<int>(first / from.cols);
  const int col = static_cast<int>(first - int64_t{row} * from.cols);
  if (from.transposed) {
    return LoadFloats<kCount>(from.data, from.type, col * from.rows + row, from.rows);
  }
  const float scale = LoadScale(from, row, col / from.blocks.block_cols);
  const auto* codes = reinterpret_cast<const uint8_t*>(CodesOfRow(from, row));
  Floats<kCount> floats;
  if (from.blocks.encoding == Encoding::kE4m3) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      floats.values[i] = ToFloat(Dequantize(Encoding::kE4m3, codes, col + i, scale));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      floats.values[i] = ToFloat(Dequantize(Encoding::kE2m1, codes, col + i, scale));
    }
  }
  return floats;
}

__device__ __forceinline__ float ServedValue(const StoredMatrix& from, int64_t index) {
  return RoundTo(from.served, LoadValues<1>(from, index).values[0]);
}

// How a matrix is read. The first two are what trainers send most, and take 16 bytes in one load.
enum class Reading : uint8_t { kAsServed, kF32AsBf16, kAny };

__device__ __forceinline__ Reading ReadingOf(const StoredMatrix& from) {
  if (from.transposed || !IsAligned(from.data, sizeof(Chunk))) return Reading::kAny;
  const bool to_bf16 = from.served == DType::kBf16;
  if (from.type == StoredType::kF32) return to_bf16 ? Reading::kF32AsBf16 : Reading::kAsServed;
  return from.type == StoredType::kBf16 && to_bf16 ? Reading::kAsServed : Reading::kAny;
}

__device__ __forceinline__ int ValuesInChunk(DType dtype) { return dtype == DType::kBf16 ? 8 : 4; }

// Sixteen bytes of served values. Only kAny allows that they do not start at a multiple of 16 bytes
// from `data`, and only for plain floats. In the served type even a NaN keeps its bits.
template <Reading kReading>
__device__ __forceinline__ Chunk ServedChunk(const StoredMatrix& from, int64_t first) {
  const int64_t index = first - int64_t{from.first_row} * from.cols;
  if constexpr (kReading == Reading::kAsServed) {
    return *reinterpret_cast<const Chunk*>(from.data + index * SizeOf(from.served));
  }
  Chunk chunk;
  if constexpr (kReading == Reading::kF32AsBf16) {
    const auto* halves = reinterpret_cast<const Chunk*>(from.data + index * sizeof(float));
    const Chunk low = halves[0], high = halves[1];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      chunk.words[i] = PackBf16(FloatOf(low.words[2 * i]), FloatOf(low.words[2 * i + 1]));
      chunk.words[i + 2] = PackBf16(FloatOf(high.words[2 * i]), FloatOf(high.words[2 * i + 1]));
    }
  } else if (from.served == DType::kBf16) {
    const Floats<8> floats = LoadValues<8>(from, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = floats.values[2 * i], high = floats.values[2 * i + 1];
      chunk.words[i] =
          from.type == StoredType::kBf16 ? BitsOf(high) | BitsOf(low) >> 16 : PackBf16(low, high);
    }
  } else {
    const Floats<4> floats = LoadValues<4>(from, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) chunk.words[i] = BitsOf(floats.values[i]);
  }
  return chunk;
}

}  // namespace lockstep::cuda
