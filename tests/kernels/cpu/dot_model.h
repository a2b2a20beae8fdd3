// vdpbf16ps in scalar code, from the operation that Intel's instruction set reference gives: two
// fused multiply-adds, the upper halves first, with "daz in, ftz out and RNE rounding".
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/numerics.h"

namespace lockstep {

inline float Flushed(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

inline float FlushingFma(float a, float b, float sum) {
  return Flushed(std::fma(Flushed(a), Flushed(b), Flushed(sum)));
}

inline float UpperHalf(uint32_t pair) { return FloatOf(pair & 0xffff0000u); }
inline float LowerHalf(uint32_t pair) { return FloatOf(pair << 16); }

inline float IntelDot(float sum, uint32_t a, uint32_t b) {
  return FlushingFma(LowerHalf(a), LowerHalf(b), FlushingFma(UpperHalf(a), UpperHalf(b), sum));
}

}  // namespace lockstep
