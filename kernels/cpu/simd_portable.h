// Vectors in plain C++, for CPUs with no fused multiply-add in a SIMD unit that we build for.
//
// Highway's own fallbacks round twice in MulAdd, so they cannot give the contract's bits. This one
// has the width and the register count of AVX-512, so that every machine tests that blocking.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/numerics.h"

#define LS_BEGIN_TARGET namespace lockstep::cpu::LS_TARGET {
#define LS_END_TARGET }
#define LS_INLINE inline

LS_BEGIN_TARGET

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

template <typename T>
struct Lanes {
  T lane[kLanes];
};
using Vec = Lanes<float>;
using Words = Lanes<uint32_t>;
using Mask = Lanes<bool>;

template <typename Function>
auto EachLane(Function function) {
  Lanes<decltype(function(0))> result;
  for (int i = 0; i < kLanes; ++i) result.lane[i] = function(i);
  return result;
}

// Defines a function whose result has `expression` in each lane i. Inlining these would multiply
// the compile time, for a target whose speed is that of std::fma.
#define LS_LANEWISE(signature, expression)                                 \
  [[gnu::noinline]] inline auto signature {                                \
    return EachLane([&]([[maybe_unused]] int i) { return (expression); }); \
  }

LS_LANEWISE(Splat(float x), x)
LS_LANEWISE(SplatWord(uint32_t x), x)
LS_LANEWISE(Load(const float* from), from[i])
LS_LANEWISE(Load(const Bf16* from), ToFloat(from[i]))

LS_LANEWISE(Add(const Vec& a, const Vec& b), a.lane[i] + b.lane[i])
LS_LANEWISE(Sub(const Vec& a, const Vec& b), a.lane[i] - b.lane[i])
LS_LANEWISE(Mul(const Vec& a, const Vec& b), a.lane[i] * b.lane[i])
LS_LANEWISE(Div(const Vec& a, const Vec& b), a.lane[i] / b.lane[i])
LS_LANEWISE(Neg(const Vec& a), -a.lane[i])
LS_LANEWISE(Abs(const Vec& a), std::abs(a.lane[i]))
LS_LANEWISE(Sqrt(const Vec& a), std::sqrt(a.lane[i]))
LS_LANEWISE(SwapPairs(const Vec& a), a.lane[i ^ 1])
LS_LANEWISE(MulAdd(const Vec& a, const Vec& b, const Vec& c),
            std::fma(a.lane[i], b.lane[i], c.lane[i]))
// Either operand, if one is NaN or both are zeros.
LS_LANEWISE(Max(const Vec& a, const Vec& b), a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i])

LS_LANEWISE(Eq(const Vec& a, const Vec& b), a.lane[i] == b.lane[i])
LS_LANEWISE(Lt(const Vec& a, const Vec& b), a.lane[i] < b.lane[i])
LS_LANEWISE(IsNaN(const Vec& a), std::isnan(a.lane[i]))
LS_LANEWISE(And(const Mask& a, const Mask& b), a.lane[i] && b.lane[i])
LS_LANEWISE(AndNot(const Mask& no, const Mask& yes), !no.lane[i] && yes.lane[i])
LS_LANEWISE(FirstLanes(int count), i < count)
LS_LANEWISE(IfThenElse(const Mask& mask, const Vec& yes, const Vec& no),
            mask.lane[i] ? yes.lane[i] : no.lane[i])

LS_LANEWISE(AsWords(const Vec& a), BitsOf(a.lane[i]))
LS_LANEWISE(AsVec(const Words& a), FloatOf(a.lane[i]))
LS_LANEWISE(Add(const Words& a, const Words& b), a.lane[i] + b.lane[i])
LS_LANEWISE(Sub(const Words& a, const Words& b), a.lane[i] - b.lane[i])
LS_LANEWISE(And(const Words& a, const Words& b), a.lane[i] & b.lane[i])
LS_LANEWISE(AndNot(const Words& no, const Words& yes), ~no.lane[i] & yes.lane[i])
LS_LANEWISE(Or(const Words& a, const Words& b), a.lane[i] | b.lane[i])
// These three see words as signed. Truncate gives any word for a value that int32 does not hold.
LS_LANEWISE(AbsOfSigned(const Words& a), a.lane[i] >> 31 != 0 ? -a.lane[i] : a.lane[i])
LS_LANEWISE(ToFloat(const Words& a), static_cast<float>(static_cast<int32_t>(a.lane[i])))
LS_LANEWISE(Truncate(const Vec& a),
            std::abs(a.lane[i]) < 0x1p31f ? uint32_t(static_cast<int32_t>(a.lane[i])) : 0u)
template <int kBits>
LS_LANEWISE(ShiftLeft(const Words& a), a.lane[i] << kBits)
template <int kBits>
LS_LANEWISE(ShiftRight(const Words& a), a.lane[i] >> kBits)
#undef LS_LANEWISE

inline Vec operator+(const Vec& a, const Vec& b) {
  return Add(a, b);
}
inline Vec operator-(const Vec& a, const Vec& b) { return Sub(a, b); }
inline Vec operator*(const Vec& a, const Vec& b) { return Mul(a, b); }
inline Vec operator/(const Vec& a, const Vec& b) { return Div(a, b); }

// No load or store needs more than its element's alignment.
inline Words LoadWords(const void* from) {
  Words words;
  std::memcpy(words.lane, from, sizeof(words.lane));
  return words;
}
inline void StoreWords(const Words& words, void* to) {
  std::memcpy(to, words.lane, sizeof(words.lane));
}
inline void Store(const Vec& a, float* to) { std::memcpy(to, a.lane, sizeof(a.lane)); }
// Of values that bf16 holds exactly.
inline void Store(const Vec& a, Bf16* to) {
  for (int i = 0; i < kLanes; ++i) to[i] = {static_cast<uint16_t>(BitsOf(a.lane[i]) >> 16)};
}

// The next ones see words as bytes, in blocks of 16, or as 16-bit halves.
template <typename T>
using Parts = std::array<T, sizeof(Words) / sizeof(T)>;

// Part i of the result is function(the parts of a, those of b, i).
template <typename T, typename Function>
[[gnu::noinline]] Words EachPart(const Words& a, const Words& b, Function function) {
  const auto first = std::bit_cast<Parts<T>>(a);
  const auto second = std::bit_cast<Parts<T>>(b);
  Parts<T> result;
  for (size_t i = 0; i < result.size(); ++i) result[i] = function(first, second, i);
  return std::bit_cast<Words>(result);
}

// The same 16 bytes in every block.
inline Words LoadTable(const uint8_t* from) {
  Words words;
  for (int i = 0; i < kLanes; i += 4) std::memcpy(words.lane + i, from, 16);
  return words;
}
inline Words SplatByte(uint8_t x) { return SplatWord(0x01010101u * x); }
inline Words AddBytes(const Words& a, const Words& b) {
  return EachPart<uint8_t>(a, b, [](auto& x, auto& y, int i) { return x[i] + y[i]; });
}
// The low four bits of an index choose within its own block, and its top bit gives 0 instead.
inline Words LookUpBytes(const Words& table, const Words& indices) {
  return EachPart<uint8_t>(table, indices, [](auto& x, auto& y, int i) {
    return y[i] < 0x80 ? x[i / 16 * 16 + y[i] % 16] : 0;
  });
}
// The lower or upper eight bytes of each block, from `a` and `b` in turn.
inline Words ZipLowerBytes(const Words& a, const Words& b) {
  return EachPart<uint8_t>(
      a, b, [](auto& x, auto& y, int i) { return (i % 2 == 0 ? x : y)[i / 16 * 8 + i / 2]; });
}
inline Words ZipUpperBytes(const Words& a, const Words& b) {
  return EachPart<uint8_t>(
      a, b, [](auto& x, auto& y, int i) { return (i % 2 == 0 ? x : y)[i / 16 * 8 + i / 2 + 8]; });
}
// The same for the lower or upper two words of each block.
inline Words ZipLowerWords(const Words& a, const Words& b) {
  return EachPart<uint32_t>(
      a, b, [](auto& x, auto& y, int i) { return (i % 2 == 0 ? x : y)[i / 4 * 2 + i / 2]; });
}
inline Words ZipUpperWords(const Words& a, const Words& b) {
  return EachPart<uint32_t>(
      a, b, [](auto& x, auto& y, int i) { return (i % 2 == 0 ? x : y)[i / 4 * 2 + i / 2 + 2]; });
}
// Signed and saturating.
inline Words SubtractHalves(const Words& a, const Words& b) {
  return EachPart<int16_t>(
      a, b, [](auto& x, auto& y, int i) { return std::clamp(x[i] - y[i], INT16_MIN, INT16_MAX); });
}
// Unsigned.
inline Words MinOfHalves(const Words& a, const Words& b) {
  return EachPart<uint16_t>(a, b, [](auto& x, auto& y, int i) { return std::min(x[i], y[i]); });
}
inline Words MaxOfHalves(const Words& a, const Words& b) {
  return EachPart<uint16_t>(a, b, [](auto& x, auto& y, int i) { return std::max(x[i], y[i]); });
}

// Whether CPUs that run this target may have vdpbf16ps, and whether this one does. Only then is
// there a DotInstruction, which takes two bf16 values from each word of `a` and `b`.
inline constexpr bool kTargetHasDot = false;
inline bool CpuHasDot() { return false; }
Vec DotInstruction(Vec sums, Words a, Words b);

// Reads four words at `offset` in each of kLanes rows. Lane i of result j is word j of row i.
inline std::array<Words, 4> LoadTransposed(const char* const* rows, int offset) {
  std::array<Words, 4> words;
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < 4; ++j) std::memcpy(&words[j].lane[i], rows[i] + offset + 4 * j, 4);
  }
  return words;
}

// Bit i is lane i.
inline uint32_t LaneBits(const Mask& mask) {
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= uint32_t{mask.lane[i]} << i;
  return bits;
}

// Adds the upper half of the lanes to the lower half until one lane is left.
inline float ButterflySum(Vec a) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) a.lane[i] += a.lane[half + i];
  }
  return a.lane[0];
}

// Any lane, if one is NaN.
inline float GreatestLane(const Vec& a) {
  float greatest = a.lane[0];
  for (const float x : a.lane) greatest = x > greatest ? x : greatest;
  return greatest;
}

LS_END_TARGET
