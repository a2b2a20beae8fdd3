// dequantize.h's look-ups for E4M3 codes where each row has a scale, and so a table, of its own.
//
// A look-up serves one row, so its results are transposed. To pay for that, the codes of tier 0
// take a branch: under a row's own scale, about one weight in 10,000 is so small.
#pragma once

#include <array>

#include "kernels/cpu/quantized.h"
#include "kernels/cpu/vector_math.h"

LS_BEGIN_TARGET

// The bf16 values of a run of kLanes channels. Lane i of pair j has steps 2j and 2j + 1 of channel
// i.
using RunPairs = std::array<Words, kRunSteps / 2>;

// The run's four vectors begin `first` bytes into the eight.
template <bool kIrregular>
LS_INLINE void LookUpRun(const char* codes, const RowTables& tables, int first, RunPairs& pairs) {
  static constexpr uint8_t kUnlessTierZero[kPlaces] = {0, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80};
  Words values[2][4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int at = first + i * kVectorBytes;
    const Words stored = LoadWords(codes + at);
    const Words places = And(ShiftRight<3>(stored), SplatByte(0x0f));
    Words low = LookUpBytes(LoadWords(tables.low + at), places);
    Words high =
        AddBytes(LookUpBytes(LoadWords(tables.high + at), places), And(stored, SplatByte(0x87)));
    if constexpr (kIrregular) {
      const Words fixes =
          Or(places, LookUpBytes(LoadTable(kUnlessTierZero), And(stored, SplatByte(7))));
      low = AddBytes(low, LookUpBytes(LoadWords(tables.low_fix + at), fixes));
      high = AddBytes(high, LookUpBytes(LoadWords(tables.high_fix + at), fixes));
    }
    values[0][i] = ZipLowerBytes(low, high);
    values[1][i] = ZipUpperBytes(low, high);
  }
#pragma GCC unroll 2
  for (int part = 0; part < 2; ++part) {
    const Words even_early = ZipLowerWords(values[part][0], values[part][2]);
    const Words odd_early = ZipLowerWords(values[part][1], values[part][3]);
    const Words even_late = ZipUpperWords(values[part][0], values[part][2]);
    const Words odd_late = ZipUpperWords(values[part][1], values[part][3]);
    pairs[4 * part] = ZipLowerWords(even_early, odd_early);
    pairs[4 * part + 1] = ZipUpperWords(even_early, odd_early);
    pairs[4 * part + 2] = ZipLowerWords(even_late, odd_late);
    pairs[4 * part + 3] = ZipUpperWords(even_late, odd_late);
  }
}

// Some runs of one panel.
struct Runs {
  const char* codes;
  const RunMarks* marks;
  int count;
};

// The lines of one run go to the sink between the look-ups of the next, so that the sink's chains
// of multiply-adds do not hold those up.
template <typename Sink>
LS_INLINE void LookUpRuns(Runs runs, const RowTables& tables, Sink&& sink) {
  constexpr int kHalfBytes = kRunSteps * kLanes;
  constexpr int kHalfPairs = kRunSteps / 4;
  RunPairs pairs[2][2];
  const auto look_up = [&](int run, int half) __attribute__((always_inline)) {
    const char* const codes = runs.codes + run * 2 * kHalfBytes;
    for (int i = 0; i < kHalfBytes; i += kCacheLine) {
      __builtin_prefetch(codes + half * kHalfBytes + i + kCodesAhead);
    }
    if ((runs.marks[run] >> half * kLanes & ((1u << kLanes) - 1)) == 0) [[likely]] {
      LookUpRun<false>(codes, tables, half * kHalfBytes, pairs[run & 1][half]);
    } else {
      LookUpRun<true>(codes, tables, half * kHalfBytes, pairs[run & 1][half]);
    }
  };
  const auto hand_on = [&](int run, int first) __attribute__((always_inline)) {
    const auto& [low, high] = pairs[run & 1];
#pragma GCC unroll 4
    for (int j = first; j < first + kHalfPairs; ++j) {
      sink.Take(AsVec(ShiftLeft<16>(low[j])), AsVec(ShiftLeft<16>(high[j])));
      sink.Take(AsVec(UpperHalves(low[j])), AsVec(UpperHalves(high[j])));
    }
  };
  look_up(0, 0);
  look_up(0, 1);
  for (int run = 1; run < runs.count; ++run) {
    look_up(run, 0);
    hand_on(run - 1, 0);
    look_up(run, 1);
    hand_on(run - 1, kHalfPairs);
  }
  hand_on(runs.count - 1, 0);
  hand_on(runs.count - 1, kHalfPairs);
}

LS_END_TARGET
