// Where every operand is of ordinary size, products and their alignment are exact in fp32, so a
// row's eight outputs can be computed side by side in SIMD lanes. Other rows go to the reference.

#include "tests/cuda_emulator/mma_tile.h"

#include <bit>
#include <cstring>

#include "kernels/numerics.h"

namespace lockstep::emulator {
namespace {

constexpr int kK = MmaTile::kK;
constexpr int kWidth = 4;  // what every SIMD unit has

using Floats = float __attribute__((vector_size(kWidth * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kWidth * sizeof(int32_t))));

constexpr int32_t kExponentMask = 0x7f800000;
constexpr int kOperandRange = 40;  // ordinary: zero, or an exponent within this of 0
constexpr int kSumRange = 2 * kOperandRange;
// No ordinary product has a lower exponent, and a sum that has is still a whole number of units.
constexpr float kLeastUnit = 0x1p-80f;

bool IsOrdinary(float x, int range) {
  const uint32_t magnitude = BitsOf(x) & 0x7fffffffu;
  return (magnitude == 0) | ((magnitude >> 23) - (127u - range) <= 2u * range);
}

// 2^exponent, or 0 for a zero.
float UnitOf(float x) { return FloatOf(BitsOf(x) & kExponentMask); }
Floats UnitOf(Floats x) { return std::bit_cast<Floats>(std::bit_cast<Ints>(x) & kExponentMask); }
Floats Max(Floats x, Floats y) { return x > y ? x : y; }

// Four columns of b, by k.
struct Columns {
  Floats values[kK];
  Floats units[kK];
};

// One fused step, over k from `first`.
Floats Step(const reference::TensorCore& core, const float* a, const Columns& b, int first,
            Floats c) {
  const int end = first + core.products;
  Floats greatest = Max(UnitOf(c), Floats{} + kLeastUnit);
  for (int k = first; k < end; ++k) greatest = Max(greatest, UnitOf(a[k]) * b.units[k]);
  const Floats per_unit = static_cast<float>(1 << core.fraction_bits) / greatest;

  // All the terms together could overflow 32 bits, and half of them cannot.
  Ints even = __builtin_convertvector(c * per_unit, Ints);
  Ints odd{};
  for (int k = first; k < end; k += 2) {
    even += __builtin_convertvector(a[k] * b.values[k] * per_unit, Ints);
    odd += __builtin_convertvector(a[k + 1] * b.values[k + 1] * per_unit, Ints);
  }
  constexpr uint64_t kFloatPrecision = ~uint64_t{0} << (53 - 24);
  for (int n = 0; n < kWidth; ++n) {
    const auto units = static_cast<double>(int64_t{even[n]} + odd[n]);
    c[n] =
        static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(units) & kFloatPrecision));
  }
  return c / per_unit;
}

}  // namespace

void MmaTile::Multiply(const reference::TensorCore& core) {
  Columns columns[kN / kWidth];
  bool b_is_ordinary = true;
  for (int n = 0; n < kN; ++n) {
    for (int k = 0; k < kK; ++k) {
      const float value = ToFloat(Bf16{b[n][k]});
      b_is_ordinary &= IsOrdinary(value, kOperandRange);
      columns[n / kWidth].values[k][n % kWidth] = value;
    }
  }
  for (Columns& four : columns) {
    for (int k = 0; k < kK; ++k) four.units[k] = UnitOf(four.values[k]);
  }

  for (int m = 0; m < kM; ++m) {
    float row[kK];
    int unusual = b_is_ordinary ? 0 : 1;
    int nonzero = 0;
    for (int k = 0; k < kK; ++k) {
      row[k] = ToFloat(Bf16{a[m][k]});
      unusual += !IsOrdinary(row[k], kOperandRange);
      nonzero += row[k] != 0;
    }
    for (int n = 0; n < kN; ++n) unusual += !IsOrdinary(c[m][n], kSumRange);

    if (unusual != 0) {
      for (int n = 0; n < kN; ++n) c[m][n] = core.Dot(a[m], b[n], kK, c[m][n]);
    } else if (nonzero == 0) {  // as most rows of a decode are
      for (int n = 0; n < kN; ++n) c[m][n] += 0.0f;
    } else {
      for (int n = 0; n < kN; n += kWidth) {
        Floats sums;
        std::memcpy(&sums, &c[m][n], sizeof(sums));
        for (int k = 0; k < kK; k += core.products) {
          sums = Step(core, row, columns[n / kWidth], k, sums);
        }
        std::memcpy(&c[m][n], &sums, sizeof(sums));
      }
    }
  }
}

}  // namespace lockstep::emulator
