// reference/tensor_core.cc on vectors. Each lane is an output, as it is in panel.cc.
//
// Order: steps of 8 or 16 products, upward along K from the start of the GEMM.
// Rounding: a step finds the greatest exponent of its terms, cuts each term toward zero to a whole
// number of units, adds the units as integers, and cuts their sum to fp32.
// May vary: the vector width, the blocks of x, and which lanes are left to the reference.
//
// The reference works in fp64. Here fp32 and int32 are exact too, provided that the greatest
// exponent lies from kLeastExponent to kGreatestExponent. No product then overflows, one that
// underflows is less than a unit in any case, and a result that is not zero is a normal number. A
// lane outside that range, which includes any with an infinity or a NaN, takes the reference's
// code for that step. Steps whose terms are all zero are common, and stay in the vectors.

#include "kernels/cpu/tensor_core_panel.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/cpu/row.h"
#include "kernels/reference/tensor_core.h"

LS_BEGIN_TARGET
namespace {

using reference::TensorCore;

constexpr int kLine = LineBytes(DType::kBf16);
constexpr int kLongestStep = reference::kHopperTensorCore.products;
constexpr int kLeastExponent = -100;
constexpr int kGreatestExponent = 120;
// A step's sum is less than 65.5 * 2^25 units. So one that wraps around in an int32 still has a
// magnitude above this.
constexpr float kMostUnits = 62 * 0x1p25f;

// A block of x stays in the L1 cache while the panels pass by.
constexpr int kBlockRows = 32;
constexpr int kBlockElements = 2048;
constexpr int kPrefetchLines = 2048 / kLine;

// A step is whole rounds or half of one, so its lines lie as the first ones of a panel do.
static_assert(kRoundLines == 8 || kRoundLines == 16);
static_assert(kMxBlock % kLongestStep == 0 && kKeyTile % kLongestStep == 0,
              "callers cut K at these, which must not cut a step");

constexpr uint32_t BitsOfPower(int exponent) { return static_cast<uint32_t>(exponent + 127) << 23; }

// Exponents take 16 bits each, so one vector has those of a whole line. They are coded so that the
// sum of two tells what their product is: a zero has 0, and any other value has kNonzero more than
// its biased exponent. That of a subnormal number is 1.
constexpr uint16_t kNonzero = 1 << 9;
constexpr uint16_t kZeroProduct = 2 * kNonzero + 1;  // just below the sum for any other product

LS_INLINE Words SplatHalf(uint16_t x) { return SplatWord(0x00010001u * x); }

LS_INLINE Words ExponentCodes(Words line) {
  const Words nonzero = MinOfHalves(And(line, SplatHalf(0x7fff)), SplatHalf(1));
  const Words biased = And(ShiftRight<7>(line), SplatHalf(0xff));
  return Add(MaxOfHalves(biased, nonzero), ShiftLeft<9>(nonzero));
}

// 0 for the code of a finite value, and otherwise more than any two codes add up to.
LS_INLINE Words NotFinite(Words codes) {
  return ShiftLeft<4>(And(Add(codes, SplatHalf(1)), SplatHalf(0x100)));
}

// The biased fp32 exponent for a sum of two codes, held to [1, 255]; or 0 for kZeroProduct.
LS_INLINE Words BiasedExponents(Words sums) {
  const Words excess = SubtractHalves(sums, SplatHalf(kZeroProduct));
  const Words least = Add(MinOfHalves(excess, SplatHalf(1)), SplatHalf(126));
  return MinOfHalves(SubtractHalves(MaxOfHalves(excess, least), SplatHalf(126)), SplatHalf(255));
}

// Some rows of x, each filled up with zeros to whole steps.
struct Block {
  [[gnu::noinline]] Block(const PanelGemm& gemm, int first_row, int rows, int k, int depth)
      : stride(RoundUp(depth, kLongestStep)) {
    for (int row = 0; row < rows; ++row) {
      const Row from(gemm.x + (first_row + row) * gemm.x_stride + k);
      for (int i = 0; i < stride; i += kLanes) {
        const Vec x = i < depth ? from.Get(i, std::min(kLanes, depth - i)) : Splat(0);
        const Words both = ExponentCodes(Or(AsWords(x), ShiftRight<16>(AsWords(x))));
        Store(x, values + row * stride + i);
        StoreWords(Add(both, NotFinite(both)), codes + row * stride + i);
      }
    }
  }

  int stride;
  alignas(kCacheLine) float values[kBlockElements];
  alignas(kCacheLine) uint32_t codes[kBlockElements];  // the same in both halves
};

// The lines of one step, unpacked once for all the rows of a block.
template <const TensorCore& kCore>
class Step {
 public:
  LS_INLINE Step(const char* first_line, const int64_t* offsets) {
    Words greatest = SplatWord(0);
#pragma GCC unroll 4
    for (int i = 0; i < kCore.products; ++i) {
      const Words line = LoadWords(first_line + offsets[i]);
      const Words codes = ExponentCodes(line);
      Store(AsVec(ShiftLeft<16>(line)), values_[i]);
      Store(AsVec(UpperHalves(line)), values_[i] + kLanes);
      codes_[i] = codes;
      greatest = MaxOfHalves(greatest, codes);
    }
    least_sums_ = Add(SplatHalf(kZeroProduct), NotFinite(greatest));
  }

  // Adds the products with one row's elements to that row's kPanel sums.
  LS_INLINE void Accumulate(const float* x, const uint32_t* x_codes, float* sums) const {
    Words greatest = least_sums_;
#pragma GCC unroll 16
    for (int i = 0; i < kCore.products; ++i) {
      greatest = MaxOfHalves(greatest, Add(codes_[i], SplatWord(x_codes[i])));
    }
    const Words exponents = BiasedExponents(greatest);
    Sum low(Load(sums), ShiftLeft<23>(exponents));
    Sum high(Load(sums + kLanes), ShiftLeft<7>(UpperHalves(exponents)));
    // Unrolled whole, the integer sums get regrouped, and the factors spill.
#pragma GCC unroll 4
    for (int i = 0; i < kCore.products; ++i) {
      const Vec factor = Splat(x[i]);
      low.Take(factor * Load(values_[i]));
      high.Take(factor * Load(values_[i] + kLanes));
    }
    Finish(low, x, 0, sums);
    Finish(high, x, kLanes, sums);
  }

 private:
  // One vector of outputs during the step.
  class Sum {
   public:
    // `products` is the power of two of the greatest product.
    LS_INLINE Sum(Vec start, Words products)
        : greatest_(MaxOfHalves(AsWords(Abs(start)), products)),
          power_(MaxOfHalves(And(greatest_, SplatWord(BitsOf(kInfinity))),
                             SplatWord(BitsOfPower(kLeastExponent)))),
          per_unit_(AsVec(Sub(SplatWord(BitsOfPower(kCore.fraction_bits + 127)), power_))),
          units_(Truncate(start * per_unit_)) {}

    LS_INLINE void Take(Vec product) { units_ = Add(units_, Truncate(product * per_unit_)); }

    // The lanes in which Result is right.
    LS_INLINE Mask Exact() const {
      const Vec greatest = AsVec(greatest_);
      const Mask tiny = And(Lt(Splat(0), greatest), Lt(greatest, Power(kLeastExponent)));
      return AndNot(tiny, And(Lt(greatest, Power(kGreatestExponent + 1)),
                              Lt(Abs(Magnitude()), Splat(kMostUnits))));
    }

    LS_INLINE Vec Result() const {
      const Words unit = Sub(power_, SplatWord(kCore.fraction_bits << 23));
      return Magnitude() * AsVec(Or(unit, And(units_, SplatWord(0x80000000u))));
    }

   private:
    LS_INLINE static Vec Power(int exponent) { return AsVec(SplatWord(BitsOfPower(exponent))); }

    // Rounding to nearest goes toward zero once the bit below the leading 24 has been cleared.
    LS_INLINE Vec Magnitude() const {
      const Words magnitude = AbsOfSigned(units_);
      return ToFloat(AndNot(ShiftRight<24>(magnitude), magnitude));
    }

    Words greatest_;  // has the greatest exponent of any term, and is 0 only if every term is
    Words power_;
    Vec per_unit_;
    Words units_;
  };

  LS_INLINE void Finish(const Sum& sum, const float* x, int first_channel, float* sums) const {
    constexpr uint32_t kEveryLane = (1u << kLanes) - 1;
    const uint32_t exact = LaneBits(sum.Exact());
    if (exact == kEveryLane) [[likely]] {
      Store(sum.Result(), sums + first_channel);
    } else {
      FinishRare(sum.Result(), exact, x, first_channel, sums);
    }
  }

  [[gnu::noinline]] void FinishRare(Vec result, uint32_t exact, const float* x, int first_channel,
                                    float* sums) const {
    float results[kLanes];
    Store(result, results);
    for (int lane = 0, channel = first_channel; lane < kLanes; ++lane, ++channel) {
      if ((exact >> lane & 1) != 0) {
        sums[channel] = results[lane];
        continue;
      }
      uint16_t a[kCore.products], b[kCore.products];
      for (int i = 0; i < kCore.products; ++i) {
        a[i] = BitsOf(x[i]) >> 16;
        b[i] = BitsOf(values_[i][channel]) >> 16;
      }
      sums[channel] = kCore.Dot(a, b, kCore.products, sums[channel]);
    }
  }

  Words least_sums_;
  Words codes_[kCore.products];
  alignas(kCacheLine) float values_[kCore.products][kPanel];
};

// Multiplies a block of x, which begins at `first_row` and `k`, by every panel.
template <const TensorCore& kCore>
void MultiplyBlock(const PanelGemm& gemm, int first_row, int rows, int k, int depth) {
  const LineLayout lines = gemm.lines;
  int64_t offsets[kCore.products], padded_offsets[kCore.products];
  for (int i = 0; i < kCore.products; ++i) {
    offsets[i] = lines.Offset(i);
    padded_offsets[i] = i * kLine;
  }
  const Block block(gemm, first_row, rows, k, depth);
  const int64_t sums_stride = gemm.sums_stride;
  for (int panel = 0; panel < gemm.num_panels; ++panel) {
    const char* const data = gemm.panels + panel * gemm.panel_bytes;
    float* const sums = gemm.sums + first_row * sums_stride + panel * kPanel;
    for (int done = 0; done < depth; done += kCore.products) {
      const int ahead = done + kPrefetchLines;
      const char* const wanted =
          ahead < depth ? data + lines.Offset(k + ahead)
                        : data + gemm.panel_bytes +
                              lines.Offset(k + (ahead - depth) / kCore.products * kCore.products);
      for (int i = 0; i < kCore.products; i += std::max(1, kCacheLine / kLine)) {
        __builtin_prefetch(wanted + offsets[i]);
      }

      const char* const first_line = data + lines.Offset(k + done);
      const bool whole = depth - done >= kCore.products;
      char padded[kCore.products * kLine];
      for (int i = 0; !whole && i < kCore.products; ++i) {
        StoreWords(i < depth - done ? LoadWords(first_line + offsets[i]) : SplatWord(0),
                   padded + i * kLine);
      }
      const Step<kCore> step(whole ? first_line : padded, whole ? offsets : padded_offsets);
      for (int row = 0; row < rows; ++row) {
        const int at = row * block.stride + done;
        step.Accumulate(block.values + at, block.codes + at, sums + row * sums_stride);
      }
    }
  }
}

}  // namespace

void MultiplyAsTensorCores(const PanelGemm& gemm) {
  const auto multiply = gemm.arithmetic == Arithmetic::kHopper
                            ? MultiplyBlock<reference::kHopperTensorCore>
                            : MultiplyBlock<reference::kAmpereTensorCore>;
  for (int row = 0; row < gemm.rows && !gemm.resume; ++row) {
    std::fill_n(gemm.sums + row * gemm.sums_stride, gemm.num_panels * kPanel, 0.0f);
  }
  for (int row = 0, rows = 0; row < gemm.rows; row += rows) {
    rows = CeilDiv(gemm.rows - row, CeilDiv(gemm.rows - row, kBlockRows));
    const int depth = kBlockElements / rows / kLongestStep * kLongestStep;
    for (int k = 0; k < gemm.depth; k += depth) {
      multiply(gemm, row, rows, k, std::min(depth, gemm.depth - k));
    }
  }
}

LS_END_TARGET
