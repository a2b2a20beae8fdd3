// kernels/numerics.h on vectors: each lane takes the scalar function's operations in their order.
#pragma once

#include <algorithm>

#include "kernels/cpu/simd.h"
#include "kernels/swiglu.h"
#include "kernels/views.h"

LS_BEGIN_TARGET

LS_INLINE Words UpperHalves(Words words) { return And(words, SplatWord(0xffff0000u)); }

LS_INLINE Vec RoundTo(DType dtype, Vec x) {
  if (dtype == DType::kF32) return x;
  const Words bits = AsWords(x);
  const Words odd = And(ShiftRight<16>(bits), SplatWord(1));
  const Words rounded = UpperHalves(Add(Add(bits, SplatWord(0x7fff)), odd));
  return IfThenElse(IsNaN(x), AsVec(SplatWord(0x7fff0000u)), AsVec(rounded));
}

LS_INLINE Vec Exp(Vec x) {
  namespace c = exp_constants;
  const Vec shifted = MulAdd(x, Splat(c::kLog2E), Splat(c::kRounder));
  const Vec n = shifted - Splat(c::kRounder);
  const Vec r = MulAdd(n, Splat(-c::kLn2Low), MulAdd(n, Splat(-c::kLn2High), x));
  Vec p = MulAdd(Splat(c::kC6), r, Splat(c::kC5));
  p = MulAdd(p, r, Splat(c::kC4));
  p = MulAdd(p, r, Splat(c::kC3));
  p = MulAdd(p, r, Splat(c::kC2));
  p = MulAdd(p, r, Splat(1));
  p = MulAdd(p, r, Splat(1));
  const Vec result = p * AsVec(Add(ShiftLeft<23>(AsWords(shifted)), SplatWord(0x3f800000u)));
  return IfThenElse(Lt(x, Splat(c::kLowest)), Splat(0),
                    IfThenElse(Lt(Splat(c::kHighest), x), Splat(kInfinity), result));
}

// Log of a finite x of 1 or more, whose exponent needs no sign.
LS_INLINE Vec LogFromOne(Vec x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3u;
  const Words offset = Add(AsWords(x), SplatWord(-kRootOfHalf));
  const Vec n = ToFloat(ShiftRight<23>(offset));
  const Vec f = AsVec(Add(And(offset, SplatWord(0x7fffff)), SplatWord(kRootOfHalf))) - Splat(1);
  const Vec s = f / (Splat(2) + f);
  const Vec z = s * s;
  Vec p = MulAdd(Splat(2.0f / 9), z, Splat(2.0f / 7));
  p = MulAdd(p, z, Splat(2.0f / 5));
  p = MulAdd(p, z, Splat(2.0f / 3));
  const Vec small = MulAdd(s, z * p - f, n * Splat(exp_constants::kLn2Low));
  return MulAdd(n, Splat(exp_constants::kLn2High), f + small);
}

LS_INLINE Vec Sigmoid(Vec x) { return Splat(1) / (Splat(1) + Exp(Neg(x))); }
LS_INLINE Vec Silu(Vec x) { return x / (Splat(1) + Exp(Neg(x))); }

LS_INLINE Vec Softplus(Vec x) {
  const Vec power = Exp(x);
  const Vec sum = Splat(1) + power;
  return IfThenElse(
      Lt(Splat(20), x), x,
      IfThenElse(Lt(Splat(1), sum), LogFromOne(sum) * (power / (sum - Splat(1))), power));
}

// A NaN stays one, which Min and Max do not promise.
LS_INLINE Vec AtMost(Vec x, Vec limit) { return IfThenElse(Lt(limit, x), limit, x); }
LS_INLINE Vec AtLeast(Vec x, Vec limit) { return IfThenElse(Lt(x, limit), limit, x); }

LS_INLINE Vec SwiGluOf(Vec gate, Vec up, float limit, SwiGluForm form, DType dtype) {
  if (limit != kInfinity) {
    gate = AtMost(gate, Splat(limit));
    up = AtLeast(AtMost(up, Splat(limit)), Splat(-limit));
  }
  if (form == SwiGluForm::kSilu) return RoundTo(dtype, Silu(gate)) * up;
  const Vec open = RoundTo(dtype, Sigmoid(RoundTo(dtype, Splat(kOaiAlpha) * gate)));
  return RoundTo(dtype, up + Splat(1)) * RoundTo(dtype, gate * open);
}

// `x` with `fill` in the lanes from `count` on.
LS_INLINE Vec FillBeyond(int count, Vec x, float fill) {
  return count >= kLanes ? x : IfThenElse(FirstLanes(count), x, Splat(fill));
}

// The warp sum of `count` terms. add(i, n, partial) returns the partial sums with terms i to i + n
// added to the first n lanes. It may add zeros to the others: that can change only the sign of a
// zero, which the total's start at +0 erases.
template <typename AddTerms>
LS_INLINE float WarpSum(int count, const AddTerms& add) {
  constexpr int kVectors = kSumLanes / kLanes;
  float total = 0;
  for (int chunk = 0; chunk < count; chunk += kSumChunk) {
    const int end = std::min(count, chunk + kSumChunk);
    Vec partial[kVectors];
    for (Vec& sums : partial) sums = Splat(0);
    int i = chunk;
    for (; i + kSumLanes <= end; i += kSumLanes) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) partial[v] = add(i + v * kLanes, kLanes, partial[v]);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v, i += kLanes) {
      if (i < end) partial[v] = add(i, std::min(kLanes, end - i), partial[v]);
    }
    for (int half = kVectors / 2; half > 0; half /= 2) {
      for (int v = 0; v < half; ++v) partial[v] = partial[v] + partial[half + v];
    }
    total += ButterflySum(partial[0]);
  }
  return total;
}

LS_END_TARGET
