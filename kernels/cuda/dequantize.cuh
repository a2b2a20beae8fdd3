// From a word of codes, as ArrangeCodes leaves it, to the registers of a tensor core's operand.
#pragma once

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace lockstep::cuda {

// Pair `pair` of a word as two bf16, exactly, as E4m3ToFloat and E2m1ToFloat make them.
template <int kExponentBits, int kFractionBits>
__device__ __forceinline__ uint32_t UpcastPair(uint32_t word, int pair) {
  constexpr int kFieldBits = kExponentBits + kFractionBits;
  constexpr uint32_t kFields = 0x10001u * (((1u << kFieldBits) - 1) << (7 - kFractionBits));
  constexpr uint32_t kRebias = 0x10001u * ((255 - (1u << (kExponentBits - 1))) << 7);
  const uint32_t top = word << (pair * (1 + kFieldBits));
  return MultiplyBf16((top & 0x80008000u) | (top >> (8 - kExponentBits) & kFields), kRebias);
}

// Each format finds the scales of two neighbouring chunks as one word, turns a scale into a factor,
// and dequantises a word of codes by that.
struct E4m3 {
  using Scale = uint32_t;
  static constexpr int kBits = 8;

  static __device__ __forceinline__ uint32_t LoadScales(const char* row, const Weight& weight,
                                                        int col) {
    return reinterpret_cast<const uint32_t*>(row)[col / weight.quantization.block_cols];
  }

  static __device__ __forceinline__ uint32_t FactorOf(uint32_t scales, int /*chunk*/ = 0) {
    return scales;
  }

  static __device__ __forceinline__ void Dequantize(uint32_t word, uint32_t factor,
                                                    uint32_t (&pairs)[2]) {
    // One NaN spoils every output of its row, so it may as well spoil the other codes of its word.
    const bool has_nan = (((word & 0x7f7f7f7fu) + 0x01010101u) & 0x80808080u) != 0;
    const float scale = FloatOf(has_nan ? 0x7fc00000u : factor);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t values = UpcastPair<4, 3>(word, pair);
      pairs[pair] = PackBf16(FloatOf(values << 16) * scale, FloatOf(values & 0xffff0000u) * scale);
    }
  }
};

struct E2m1 {
  using Scale = uint8_t;
  static constexpr int kBits = 4;

  static __device__ __forceinline__ uint32_t LoadScales(const char* row, const Weight& /*weight*/,
                                                        int col) {
    return reinterpret_cast<const uint16_t*>(row)[col / (2 * kMxBlock)];
  }

  // bf16 holds any E8M0, and the product by one is exact, or overflows just as it does in fp32.
  static __device__ __forceinline__ uint32_t FactorOf(uint32_t scales, int chunk = 0) {
    const uint32_t scale = BitsOf(E8m0ToFloat(static_cast<uint8_t>(scales >> (8 * chunk))));
    return scale | scale >> 16;
  }

  static __device__ __forceinline__ void Dequantize(uint32_t word, uint32_t factor,
                                                    uint32_t (&pairs)[4]) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      pairs[pair] = MultiplyBf16(UpcastPair<2, 1>(word, pair), factor);
    }
  }
};

}  // namespace lockstep::cuda
