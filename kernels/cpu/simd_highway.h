// The operations of simd_portable.h on the one Highway target that this file is compiled for.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "kernels/numerics.h"

static_assert(HWY_NATIVE_FMA, "MulAdd must round once");

#define LS_BEGIN_TARGET   \
  HWY_BEFORE_NAMESPACE(); \
  namespace lockstep::cpu::LS_TARGET {
#define LS_END_TARGET \
  }                   \
  HWY_AFTER_NAMESPACE();
#define LS_INLINE HWY_INLINE

LS_BEGIN_TARGET

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using IntTag = hn::RebindToSigned<FloatTag>;
using HalfWordTag = hn::Rebind<uint16_t, FloatTag>;

inline constexpr int kLanes = hn::MaxLanes(FloatTag());
inline constexpr int kRegisters = HWY_TARGET == HWY_AVX2 ? 16 : 32;

// Arithmetic, comparisons and bit operations on these are Highway's, found by their arguments.
using Vec = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;
using Mask = hn::Mask<FloatTag>;

LS_INLINE Vec Splat(float x) { return hn::Set(FloatTag(), x); }
LS_INLINE Words SplatWord(uint32_t x) { return hn::Set(WordTag(), x); }
LS_INLINE Mask FirstLanes(int count) { return hn::FirstN(FloatTag(), count); }

LS_INLINE Vec SwapPairs(Vec a) { return hn::Shuffle2301(a); }

LS_INLINE Words AsWords(Vec a) { return hn::BitCast(WordTag(), a); }
LS_INLINE Vec AsVec(Words a) { return hn::BitCast(FloatTag(), a); }
// Highway's ConvertTo also saturates, at four more instructions.
LS_INLINE Words Truncate(Vec a) {
  using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
  return Words{reinterpret_cast<decltype(Words::raw)>(__builtin_convertvector(a.raw, Ints))};
}
LS_INLINE Vec ToFloat(Words a) { return hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), a)); }
LS_INLINE Words AbsOfSigned(Words a) {
  return hn::BitCast(WordTag(), hn::Abs(hn::BitCast(IntTag(), a)));
}

// Words go through bytes, which may alias anything and need no alignment.
template <typename Tag = WordTag>
LS_INLINE hn::Vec<Tag> LoadWords(const void* from) {
  const hn::Repartition<uint8_t, Tag> bytes;
  return hn::BitCast(Tag(), hn::LoadU(bytes, static_cast<const uint8_t*>(from)));
}
LS_INLINE void StoreWords(Words words, void* to) {
  const hn::Repartition<uint8_t, WordTag> bytes;
  hn::StoreU(hn::BitCast(bytes, words), bytes, static_cast<uint8_t*>(to));
}

LS_INLINE Vec Load(const float* from) { return hn::LoadU(FloatTag(), from); }
LS_INLINE Vec Load(const Bf16* from) {
  return AsVec(hn::ShiftLeft<16>(hn::PromoteTo(WordTag(), hn::LoadU(HalfWordTag(), &from->bits))));
}
LS_INLINE void Store(Vec a, float* to) { hn::StoreU(a, FloatTag(), to); }
LS_INLINE void Store(Vec a, Bf16* to) {
  const auto bits = hn::BitCast(IntTag(), hn::ShiftRight<16>(AsWords(a)));
  hn::StoreU(hn::DemoteTo(HalfWordTag(), bits), HalfWordTag(), &to->bits);
}

using ByteTag = hn::Repartition<uint8_t, WordTag>;

template <typename T>
LS_INLINE auto As(Words a) {
  return hn::BitCast(hn::Repartition<T, WordTag>(), a);
}

LS_INLINE Words LoadTable(const uint8_t* from) {
  // Highway asks for an aligned address.
  alignas(16) uint8_t table[16];
  std::memcpy(table, from, sizeof(table));
  return hn::BitCast(WordTag(), hn::LoadDup128(ByteTag(), table));
}
LS_INLINE Words SplatByte(uint8_t x) { return SplatWord(0x01010101u * x); }
LS_INLINE Words AddBytes(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::Add(As<uint8_t>(a), As<uint8_t>(b)));
}
LS_INLINE Words LookUpBytes(Words table, Words indices) {
  // Only x86 ignores the three bits between.
  if constexpr (!HWY_ARCH_X86) indices = And(indices, SplatByte(0x8f));
  return hn::BitCast(WordTag(), hn::TableLookupBytesOr0(As<uint8_t>(table), As<uint8_t>(indices)));
}
LS_INLINE Words ZipLowerBytes(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::InterleaveLower(ByteTag(), As<uint8_t>(a), As<uint8_t>(b)));
}
LS_INLINE Words ZipUpperBytes(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::InterleaveUpper(ByteTag(), As<uint8_t>(a), As<uint8_t>(b)));
}
LS_INLINE Words ZipLowerWords(Words a, Words b) { return hn::InterleaveLower(WordTag(), a, b); }
LS_INLINE Words ZipUpperWords(Words a, Words b) { return hn::InterleaveUpper(WordTag(), a, b); }
LS_INLINE Words SubtractHalves(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::SaturatedSub(As<int16_t>(a), As<int16_t>(b)));
}
LS_INLINE Words MinOfHalves(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::Min(As<uint16_t>(a), As<uint16_t>(b)));
}
LS_INLINE Words MaxOfHalves(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::Max(As<uint16_t>(a), As<uint16_t>(b)));
}

#if HWY_TARGET == HWY_AVX3
inline constexpr bool kTargetHasDot = true;
inline bool CpuHasDot() { return __builtin_cpu_supports("avx512bf16") != 0; }
// The intrinsic would need a target of its own, and so a further copy of every kernel.
LS_INLINE Vec DotInstruction(Vec sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
}
#else
inline constexpr bool kTargetHasDot = false;
inline bool CpuHasDot() { return false; }
Vec DotInstruction(Vec sums, Words a, Words b);
#endif

// Each block of four lanes comes from every fourth row.
template <typename Tag>
LS_INLINE hn::Vec<Tag> LoadBlocks(const char* const* rows, int offset) {
  constexpr int kCount = hn::MaxLanes(Tag());
  if constexpr (kCount == 4) {
    return LoadWords<Tag>(rows[0] + offset);
  } else {
    return hn::Combine(Tag(), LoadBlocks<hn::Half<Tag>>(rows + kCount / 2, offset),
                       LoadBlocks<hn::Half<Tag>>(rows, offset));
  }
}

// The loads cross the blocks, so that the shuffles need not.
LS_INLINE std::array<Words, 4> LoadTransposed(const char* const* rows, int offset) {
  const WordTag tag;
  const Words a = LoadBlocks<WordTag>(rows, offset);
  const Words b = LoadBlocks<WordTag>(rows + 1, offset);
  const Words c = LoadBlocks<WordTag>(rows + 2, offset);
  const Words d = LoadBlocks<WordTag>(rows + 3, offset);
  const Words ac01 = hn::InterleaveLower(tag, a, c);
  const Words bd01 = hn::InterleaveLower(tag, b, d);
  const Words ac23 = hn::InterleaveUpper(tag, a, c);
  const Words bd23 = hn::InterleaveUpper(tag, b, d);
  return {hn::InterleaveLower(tag, ac01, bd01), hn::InterleaveUpper(tag, ac01, bd01),
          hn::InterleaveLower(tag, ac23, bd23), hn::InterleaveUpper(tag, ac23, bd23)};
}

LS_INLINE uint32_t LaneBits(Mask mask) {
  uint8_t bytes[8] = {};
  hn::StoreMaskBits(FloatTag(), mask, bytes);
  return bytes[0] | uint32_t{bytes[1]} << 8;
}

// Highway's SumOfLanes promises no order.
template <typename Tag = FloatTag>
LS_INLINE float ButterflySum(hn::Vec<Tag> a) {
  if constexpr (hn::MaxLanes(Tag()) == 1) {
    return hn::GetLane(a);
  } else {
    const hn::Half<Tag> half;
    return ButterflySum<hn::Half<Tag>>(hn::LowerHalf(half, a) + hn::UpperHalf(half, a));
  }
}

LS_INLINE float GreatestLane(Vec a) { return hn::GetLane(hn::MaxOfLanes(FloatTag(), a)); }

LS_END_TARGET
