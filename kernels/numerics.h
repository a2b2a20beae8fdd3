// The scalar arithmetic that every backend shares, on the host and on a GPU.
//
// Everything here is built from IEEE operations that round once, so it gives the same bits
// wherever it is compiled, provided that the compiler contracts nothing. A change that moves any
// result's bits, here or in kernels/reference/, raises kNumericsVersion.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define LS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define LS_HOST_DEVICE inline
#endif

namespace lockstep {

inline constexpr int kNumericsVersion = 1;

// A "warp sum" cuts its terms into chunks. Term i of a chunk goes to partial sum i % kSumLanes,
// which starts at +0. A butterfly (lane ^ 16, 8, 4, 2, 1) adds the partial sums, and the chunks'
// results are added left to right onto +0.
inline constexpr int kSumChunk = 1024;
inline constexpr int kSumLanes = 32;

// Attention visits keys in tiles and restarts its softmax state at spans, both counted from
// position 0.
inline constexpr int kKeyTile = 64;
inline constexpr int kKeySpan = 512;

inline constexpr float kInfinity = INFINITY;

LS_HOST_DEVICE uint32_t BitsOf(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof(bits));
  return bits;
}

LS_HOST_DEVICE float FloatOf(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof(x));
  return x;
}

LS_HOST_DEVICE bool IsNan(float x) { return (BitsOf(x) & 0x7fffffffu) > 0x7f800000u; }

struct Bf16 {
  uint16_t bits;
};

LS_HOST_DEVICE float ToFloat(Bf16 x) { return FloatOf(uint32_t{x.bits} << 16); }
LS_HOST_DEVICE float ToFloat(float x) { return x; }

// To nearest even. A NaN stays a NaN: the carry alone would turn 0x7fffffff into -0.
LS_HOST_DEVICE Bf16 ToBf16(float x) {
  if (IsNan(x)) return {0x7fff};
  const uint32_t bits = BitsOf(x);
  return {static_cast<uint16_t>((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16)};
}

LS_HOST_DEVICE float RoundToBf16(float x) { return ToFloat(ToBf16(x)); }

// The constants of Exp, for SIMD code that spells out the same operations.
namespace exp_constants {
inline constexpr float kLowest = -87.0f;  // below it the result is 0, so it is never subnormal
inline constexpr float kHighest = 88.0f;  // above it the result is infinity
inline constexpr float kLog2E = 0x1.715476p+0f;
inline constexpr float kRounder = 0x1.8p+23f;  // adding it leaves an integer in the low bits
inline constexpr float kLn2High = 0x1.62e4p-1f;
inline constexpr float kLn2Low = 0x1.7f7d1cp-20f;
// (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2, fitted for the least relative error in e^r.
inline constexpr float kC2 = 0x1.fffffcp-2f;
inline constexpr float kC3 = 0x1.555492p-3f;
inline constexpr float kC4 = 0x1.5558f2p-5f;
inline constexpr float kC5 = 0x1.123a2p-7f;
inline constexpr float kC6 = 0x1.6a23cep-10f;
}  // namespace exp_constants

// e^x, within 1 unit in the last place. Exp(0) is exactly 1 and Exp(-inf) exactly 0.
LS_HOST_DEVICE float Exp(float x) {
  namespace c = exp_constants;
  const float shifted = fmaf(x, c::kLog2E, c::kRounder);
  const float n = shifted - c::kRounder;
  const float r = fmaf(n, -c::kLn2Low, fmaf(n, -c::kLn2High, x));
  float p = fmaf(c::kC6, r, c::kC5);
  p = fmaf(p, r, c::kC4);
  p = fmaf(p, r, c::kC3);
  p = fmaf(p, r, c::kC2);
  p = fmaf(p, r, 1.0f);
  p = fmaf(p, r, 1.0f);
  const float result = p * FloatOf((BitsOf(shifted) << 23) + 0x3f800000u);
  return x < c::kLowest ? 0.0f : x > c::kHighest ? kInfinity : result;
}

// ln(x) for a positive normal x, within 1 unit in the last place. Log(1) is exactly 0. Infinity
// and NaN pass through.
LS_HOST_DEVICE float Log(float x) {
  if (!(x < kInfinity)) return x;
  // x = 2^n (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)), and ln(1 + f) = 2 atanh(f / (2 + f)).
  const int32_t exponent = static_cast<int32_t>(BitsOf(x) - 0x3f3504f3u) >> 23;
  const float n = static_cast<float>(exponent);
  const float f = FloatOf(BitsOf(x) - (static_cast<uint32_t>(exponent) << 23)) - 1.0f;
  const float s = f / (2.0f + f);
  const float z = s * s;
  const float series = z * fmaf(fmaf(fmaf(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
  // 2s = f - sf, so the rounding of s touches only a small term.
  const float small = fmaf(s, series - f, n * exp_constants::kLn2Low);
  return fmaf(n, exp_constants::kLn2High, f + small);
}

LS_HOST_DEVICE float Sigmoid(float x) { return 1.0f / (1.0f + Exp(-x)); }
LS_HOST_DEVICE float Silu(float x) { return x / (1.0f + Exp(-x)); }

// ln(1 + e^x). The last factor makes up for the rounding of the sum, which a small e^x would not
// survive.
LS_HOST_DEVICE float Softplus(float x) {
  if (x > 20.0f) return x;
  const float power = Exp(x);
  const float sum = 1.0f + power;
  return sum == 1.0f ? power : Log(sum) * (power / (sum - 1.0f));
}

// Orders floats as unsigned integers, for every top-k. -0 equals +0, and NaN is above infinity.
// No float has the key 0.
LS_HOST_DEVICE uint32_t OrderKey(float x) {
  if (IsNan(x)) return 0xffffffffu;
  const uint32_t bits = BitsOf(x + 0.0f);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000u;
}

// Sampling adds probabilities in fixed point, where a sum has no order. The likeliest token
// weighs 2^40, so kMaxVocabulary tokens cannot overflow.
inline constexpr int kMaxVocabulary = 1 << 23;

// The weight of a probability in [0, 1], relative to the likeliest token's.
LS_HOST_DEVICE uint64_t ToMass(float relative) { return static_cast<uint64_t>(relative * 0x1p40f); }

// floor(mass * fraction / 2^64).
LS_HOST_DEVICE uint64_t ShareOf(uint64_t mass, uint64_t fraction) {
  return static_cast<uint64_t>((static_cast<__uint128_t>(mass) * fraction) >> 64);
}

// The mass that top-p must reach, for top_p in (0, 1). At least 1, so that a token is kept.
LS_HOST_DEVICE uint64_t TopPMass(uint64_t total, float top_p) {
  const uint64_t share = ShareOf(total, static_cast<uint64_t>(top_p * 0x1p64f));
  return share == 0 ? 1 : share;
}

}  // namespace lockstep
