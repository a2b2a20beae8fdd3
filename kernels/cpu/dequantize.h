// Turns the codes of one quantised panel into bf16 lines, and hands them to a sink in order.
//
// Rounding: every weight is what Dequantize gives. No floating-point operation sees a subnormal
// code, so those cost no more than others.
//
// A sink takes a line either as Words, or as two vectors of bf16 values. All here is inlined, so
// that a sink may keep its sums in registers.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/cpu/dequantize_rows.h"
#include "kernels/cpu/quantized.h"
#include "kernels/cpu/vector_math.h"

LS_BEGIN_TARGET

// How far ahead scales are requested.
inline constexpr int kScalesAhead = 256;

// Some steps along K that share their scales.
struct CodeRun {
  const char* codes;
  int steps;
};

// Passes on lines after multiplying by the channels' scales and rounding, which is right for any
// scale. No NaN here has a payload that could carry.
template <typename Sink>
struct Scaled {
  LS_INLINE static Vec Rounded(Vec x) {
    const Words odd = And(ShiftRight<16>(AsWords(x)), SplatWord(1));
    return AsVec(UpperHalves(Add(Add(AsWords(x), SplatWord(0x7fff)), odd)));
  }
  LS_INLINE void Take(Vec first, Vec second) const {
    sink.Take(Rounded(first * low), Rounded(second * high));
  }
  LS_INLINE void Take(Words line) const {
    Take(AsVec(ShiftLeft<16>(line)), AsVec(UpperHalves(line)));
  }

  Vec low;
  Vec high;
  Sink& sink;
};

// Passes on lines after lowering the channels' exponents.
template <typename Sink>
struct Lowered {
  // -0 is the least integer and saturates. +0 alone wraps, so that the minimum restores it.
  LS_INLINE void Take(Words line) const {
    sink.Take(MinOfHalves(line, SubtractHalves(line, drops)));
  }

  Words drops;
  Sink& sink;
};

LS_INLINE Words HighNibbles(Words bytes) { return And(ShiftRight<4>(bytes), SplatByte(0x0f)); }

// An odd run gives one line too many.
template <typename Sink>
LS_INLINE void LookUpE4m3(CodeRun run, const CodeTable& table, Sink&& sink) {
  static constexpr uint8_t kSignsAndTiers[] = {0,    1,    2,    3,    4,    5,    6,    7,
                                               0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86, 0x87};
  const Words lows = LoadTable(table.low);
  const Words highs = LoadTable(table.high);
  const Words low_fixes = LoadTable(table.low_fix);
  const Words high_fixes = LoadTable(table.high_fix);
  const Words signs_and_tiers = LoadTable(kSignsAndTiers);
  const char* const end = run.codes + CeilDiv(run.steps, 2) * kVectorBytes;
  for (const char* at = run.codes; at < end; at += kVectorBytes) {
    __builtin_prefetch(at + kCodesAhead);
    const Words codes = LoadWords(at);
    const Words places = And(codes, SplatByte(0x7f));
    // Any tier but 0 carries into the top bit, for which a look-up gives 0.
    const Words irregular = AddBytes(places, SplatByte(0x70));
    const Words low = AddBytes(LookUpBytes(lows, places), LookUpBytes(low_fixes, irregular));
    const Words high =
        AddBytes(AddBytes(LookUpBytes(highs, places), LookUpBytes(high_fixes, irregular)),
                 LookUpBytes(signs_and_tiers, HighNibbles(codes)));
    sink.Take(ZipLowerBytes(low, high));
    sink.Take(ZipUpperBytes(low, high));
  }
}

// The low bytes and then the high bytes of the E2M1 codes, as bf16 under the scale 2^exponent.
constexpr std::array<uint8_t, 2 * kPlaces> E2m1Table(int exponent) {
  constexpr uint16_t kMagnitudes[] = {0, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0};
  std::array<uint8_t, 2 * kPlaces> bytes{};
  for (int code = 0; code < kPlaces; ++code) {
    const int magnitude = code % 8 > 0 ? kMagnitudes[code % 8] + (exponent << 7) : 0;
    bytes[code] = magnitude;
    bytes[kPlaces + code] = code / 8 << 7 | magnitude >> 8;
  }
  return bytes;
}

template <int kExponent, typename Sink>
LS_INLINE void LookUpE2m1(CodeRun run, Sink&& sink) {
  static constexpr auto kTable = E2m1Table(kExponent);
  const Words lows = LoadTable(kTable.data());
  const Words highs = LoadTable(kTable.data() + kPlaces);
  const char* const end = run.codes + run.steps / 4 * kVectorBytes;
  for (const char* at = run.codes; at < end; at += kVectorBytes) {
    __builtin_prefetch(at + kCodesAhead);
    const Words codes = LoadWords(at);
    const Words even = And(codes, SplatByte(0x0f));
    const Words odd = HighNibbles(codes);
    const Words even_low = LookUpBytes(lows, even);
    const Words even_high = LookUpBytes(highs, even);
    const Words odd_low = LookUpBytes(lows, odd);
    const Words odd_high = LookUpBytes(highs, odd);
    sink.Take(ZipLowerBytes(even_low, even_high));
    sink.Take(ZipLowerBytes(odd_low, odd_high));
    sink.Take(ZipUpperBytes(even_low, even_high));
    sink.Take(ZipUpperBytes(odd_low, odd_high));
  }
}

// Values are looked up under the greatest scale that cannot overflow, and lowered from there,
// unless some could become subnormal.
template <typename Sink>
LS_INLINE void DequantizeByExponents(CodeRun run, const char* exponents, Sink& sink) {
  constexpr int kGreatest = 125;
  constexpr uint32_t kExponentField = 0x7f800000u;
  const Words pairs = AsWords(Load(reinterpret_cast<const Bf16*>(exponents)));
  const Vec low = AsVec(And(ShiftLeft<7>(pairs), SplatWord(kExponentField)));
  const Vec high = AsVec(And(ShiftRight<1>(pairs), SplatWord(kExponentField)));
  const Vec least = Splat(0x1p-125f);
  const uint32_t rare = LaneBits(Lt(low, least)) | LaneBits(Lt(high, least)) |
                        LaneBits(Lt(Splat(0x1p125f), Max(low, high)));
  if (rare != 0) [[unlikely]] {
    float scales[kPanel];
    for (int channel = 0; channel < kPanel; ++channel) {
      scales[channel] = E8m0ToFloat(exponents[PlaceInLine(DType::kBf16, channel)]);
    }
    return LookUpE2m1<0>(run, Scaled<Sink>{Load(scales), Load(scales + kLanes), sink});
  }
  const Words drops = SubtractHalves(SplatWord(0x00800080u * (127 + kGreatest)),
                                     Or(ShiftRight<16>(AsWords(low)), AsWords(high)));
  LookUpE2m1<kGreatest>(run, Lowered<Sink>{drops, sink});
}

template <typename Sink>
LS_INLINE void DequantizeByRows(Runs runs, const RowTables& tables, Sink& sink) {
  if (tables.exact) [[likely]] {
    LookUpRuns(runs, tables, sink);
  } else {
    LookUpRuns(runs, RowTables::Unscaled(),
               Scaled<Sink>{Load(tables.scales), Load(tables.scales + kLanes), sink});
  }
}

// Some steps along K of one panel.
struct CodeRange {
  const char* codes;
  const char* scales;     // of the first step
  const RunMarks* marks;  // for kRowTables
  int steps;
  int first_run;  // the steps that are left in the first block
  int block_cols;
};

template <ScaleForm kForm, typename Sink>
LS_INLINE void DequantizeRange(const CodeRange& range, Sink& sink) {
  const CodeTable& unscaled = CodeTable::Unscaled();
  const char* scales = range.scales;
  for (int done = 0, left = range.first_run; done < range.steps; left = range.block_cols) {
    const CodeRun run{range.codes + done * StepBytes(kForm), std::min(left, range.steps - done)};
    __builtin_prefetch(scales + kScalesAhead);
    if constexpr (kForm == ScaleForm::kExponents) {
      DequantizeByExponents(run, scales, sink);
    } else if constexpr (kForm == ScaleForm::kRowTables) {
      DequantizeByRows({run.codes, range.marks, CeilDiv(run.steps, kRunSteps)},
                       *reinterpret_cast<const RowTables*>(scales), sink);
    } else if constexpr (kForm == ScaleForm::kFloats) {
      const auto* floats = reinterpret_cast<const float*>(scales);
      LookUpE4m3(run, unscaled, Scaled<Sink>{Load(floats), Load(floats + kLanes), sink});
    } else if (const auto& table = *reinterpret_cast<const CodeTable*>(scales); table.exact)
        [[likely]] {
      LookUpE4m3(run, table, sink);
    } else {
      LookUpE4m3(run, unscaled, Scaled<Sink>{Splat(table.scale), Splat(table.scale), sink});
    }
    done += run.steps;
    scales += ScaleBytes(kForm);
  }
}

LS_END_TARGET
