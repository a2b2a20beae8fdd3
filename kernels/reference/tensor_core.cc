#include "kernels/reference/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/numerics.h"

namespace lockstep::reference {
namespace {

// The exponent as the hardware sees it: subnormals have the lowest normal one.
int ExponentOf(float x) { return std::max(static_cast<int>((BitsOf(x) >> 23) & 0xff), 1) - 127; }

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

float RoundTowardZero(double x) {
  if (std::abs(x) >= 0x1p128) return x > 0 ? kInfinity : -kInfinity;
  const auto nearest = static_cast<float>(x);
  const float cut = std::abs(nearest) > std::abs(x) ? FloatOf(BitsOf(nearest) - 1) : nearest;
  return cut + 0.0f;
}

// Products of bf16 values and the sum of the aligned terms are all exact in a double.
float Step(const TensorCore& core, const uint16_t* a, const uint16_t* b, int count, float c) {
  double products[kHopperTensorCore.products];
  double plain_sum = c;
  int exponent = c != 0 ? std::max(ExponentOf(c), core.lowest_exponent) : core.lowest_exponent;
  for (int i = 0; i < count; ++i) {
    const float x = ToFloat(Bf16{a[i]});
    const float y = ToFloat(Bf16{b[i]});
    products[i] = static_cast<double>(x) * y;
    plain_sum += products[i];
    // A product is not renormalised: its significand may reach 4.
    if (products[i] != 0) exponent = std::max(exponent, ExponentOf(x) + ExponentOf(y));
  }
  if (!std::isfinite(plain_sum)) return static_cast<float>(plain_sum);

  // Every term, the accumulator too, is cut toward zero to a whole number of units.
  const double per_unit = PowerOfTwo(core.fraction_bits - exponent);
  auto units = static_cast<int64_t>(c * per_unit);
  for (int i = 0; i < count; ++i) units += static_cast<int64_t>(products[i] * per_unit);
  return RoundTowardZero(static_cast<double>(units) * PowerOfTwo(exponent - core.fraction_bits));
}

}  // namespace

float TensorCore::Dot(const uint16_t* a, const uint16_t* b, int count, float c) const {
  for (int first = 0; first < count; first += products) {
    c = Step(*this, a + first, b + first, std::min(products, count - first), c);
  }
  return c;
}

}  // namespace lockstep::reference
