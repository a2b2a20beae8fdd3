// The inner loop of panel.cc, two steps at a time, through vdpbf16ps.
//
// Order: that of panel.cc. In each lane the instruction does two fused multiply-adds, first with
// the upper halves of two words and then with the lower ones. So a word here has the earlier step
// in its upper half.
// Rounding: that of fused multiply-adds, except that the instruction reads and writes subnormal
// numbers as zeros, and has its own choice among NaNs. A piece of a panel that could meet either
// takes fused multiply-adds instead. This guard looks at the values as they are paired, on every
// call, so it keeps nothing that a weight update could outdate.
// May vary: the vector width, the pieces and the tiles.

#include "kernels/cpu/dot_panel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/vector_math.h"

LS_BEGIN_TARGET
namespace {

constexpr int kLine = LineBytes(DType::kBf16);
// A piece stays in the L1 cache for all the tiles.
constexpr int kPieceDepth = 16 * 1024 / kLine;

static_assert(kPieceDepth % kRoundLines == 0 && kSliceLines % 2 == 0);

// Finds the ExponentRange of the bf16 values in some vectors.
class RangeFinder {
 public:
  LS_INLINE RangeFinder() : least_(SplatWord(0xffffffffu)), greatest_(SplatWord(0)) {}

  LS_INLINE void Take(Words values) {
    const Words magnitudes = And(values, SplatWord(0x7fff7fff));
    // Less one, a zero wraps around to the greatest.
    least_ = MinOfHalves(least_, SubtractHalves(magnitudes, SplatWord(0x00010001)));
    greatest_ = MaxOfHalves(greatest_, magnitudes);
  }

  LS_INLINE void Widen(ExponentRange& range) const {
    uint16_t least[kPanel], greatest[kPanel];
    StoreWords(least_, least);
    StoreWords(greatest_, greatest);
    range.least = std::min(range.least, (std::ranges::min(least) + 1) >> 7);
    range.greatest = std::max(range.greatest, std::ranges::max(greatest) >> 7);
  }

 private:
  Words least_;
  Words greatest_;
};

// A normal bf16 value with the biased exponent e is a multiple of 2^(e - 134), and less than
// 2^(e - 126). So under this condition every product is finite, and is a multiple of 2^-126, the
// least normal number. A rounded sum of such multiples is one too, and is never subnormal.
bool ProductsAreSafe(ExponentRange x, ExponentRange weights) {
  const auto normal = [](ExponentRange range) { return range.least > 0 && range.greatest < 255; };
  return normal(x) && normal(weights) && (x.least - 134) + (weights.least - 134) >= -126 &&
         (x.greatest - 126) + (weights.greatest - 126) <= 128;
}

// The sums that a piece goes on from must be such multiples as well. Zero is one, and so is any
// fp32 number of 2^-103 or more. A NaN here stays as it is on both paths.
bool SumsAreSafe(const PanelGemm& piece) {
  uint32_t tiny = 0;
  for (int row = 0; row < piece.rows && piece.resume; ++row) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const Vec magnitude = Abs(Load(piece.sums + row * piece.sums_stride + i));
      tiny |= LaneBits(And(Lt(Splat(0), magnitude), Lt(magnitude, Splat(0x1p-103f))));
    }
  }
  return tiny == 0;
}

// Two lines become two vectors: the pairs of the first kLanes channels, and those of the rest.
ExponentRange PairLines(const PanelGemm& piece, char* pairs) {
  const LineLayout lines = piece.lines;
  RangeFinder finder;
  const auto pair = [&](const char* line) __attribute__((always_inline)) {
    const Words earlier = LoadWords(line);
    const Words later = LoadWords(line + kLine);
    finder.Take(earlier);
    finder.Take(later);
    StoreWords(Or(ShiftLeft<16>(earlier), And(later, SplatWord(0xffff))), pairs);
    StoreWords(Or(UpperHalves(earlier), ShiftRight<16>(later)), pairs + kLine);
    pairs += 2 * kLine;
  };
  const char* round = piece.panels;
  const int depth = piece.depth;
  for (int left = depth / kRoundLines; left > 0; --left, round += lines.round_bytes) {
#pragma GCC unroll 8
    for (int i = 0; i < kRoundLines; i += 2) pair(round + lines.Offset(i));
  }
  for (int i = 0; i < depth % kRoundLines; i += 2) pair(round + lines.Offset(i));
  ExponentRange range;
  finder.Widen(range);
  return range;
}

template <bool kModelled>
LS_INLINE Vec Dot(DotModel model, Vec sums, Words a, Words b) {
  if constexpr (kModelled) {
    float lanes[kLanes];
    uint32_t first[kLanes], second[kLanes];
    Store(sums, lanes);
    StoreWords(a, first);
    StoreWords(b, second);
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) lanes[i] = model(lanes[i], first[i], second[i]);
    return Load(lanes);
  } else {
    return DotInstruction(sums, a, b);
  }
}

// The part of a piece that one set of accumulators covers.
struct DotTile {
  int first_row;
  const char* pairs;
  // Moves on by `prefetch_step` bytes for each round of lines.
  const char* prefetch;
  int prefetch_step;
};

template <bool kModelled, int kRows>
void MultiplyTile(const PanelGemm& piece, const DotTile& tile) {
  const DotModel model = piece.paired.model;
  const int64_t x_stride = piece.x_stride / 2;
  const int64_t stripe_bytes = piece.lines.stripe_bytes;

  Vec sums[kRows][2];
  const auto address = [&](int v) {
    return piece.sums + (tile.first_row + v / 2) * piece.sums_stride + v % 2 * kLanes;
  };
#pragma GCC unroll 32
  for (int v = 0; v < 2 * kRows; ++v) {
    sums[v / 2][v % 2] = piece.resume ? Load(address(v)) : Splat(0);
  }

  const uint32_t* x = piece.paired.words + tile.first_row * x_stride;
  const char* pairs = tile.pairs;
  const auto step = [&]() __attribute__((always_inline)) {
    const Words low = LoadWords(pairs);
    const Words high = LoadWords(pairs + kLine);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const Words factors = SplatWord(x[row * x_stride]);
      sums[row][0] = Dot<kModelled>(model, sums[row][0], low, factors);
      sums[row][1] = Dot<kModelled>(model, sums[row][1], high, factors);
    }
    ++x;
    pairs += 2 * kLine;
  };
  const char* prefetch = tile.prefetch;
  for (int left = piece.depth / kRoundLines; left > 0; --left, prefetch += tile.prefetch_step) {
#pragma GCC unroll 1
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      for (int i = 0; i < kSliceLines * kLine; i += kCacheLine) {
        __builtin_prefetch(prefetch + stripe * stripe_bytes + i);
      }
      for (int i = 0; i < kSliceLines; i += 2) step();
    }
  }
#pragma GCC unroll 1
  for (int i = 0; i < piece.depth % kRoundLines; i += 2) step();

#pragma GCC unroll 32
  for (int v = 0; v < 2 * kRows; ++v) Store(sums[v / 2][v % 2], address(v));
}

using TileKernel = void (*)(const PanelGemm&, const DotTile&);

template <bool kModelled, int... kRowsLessOne>
TileKernel KernelFor(int rows, std::integer_sequence<int, kRowsLessOne...>) {
  static constexpr TileKernel kKernels[] = {MultiplyTile<kModelled, kRowsLessOne + 1>...};
  return kKernels[rows - 1];
}

// Each tile requests its share of the next piece, which is `piece.upcoming`.
void MultiplyPairs(const PanelGemm& piece, const char* pairs) {
  constexpr auto kRows = std::make_integer_sequence<int, kTileRows>();
  const int tiles = CeilDiv(piece.rows, kTileRows);
  const int step = piece.upcoming != nullptr ? CeilDiv(piece.lines.round_bytes, tiles) : 0;
  const char* prefetch = step > 0 ? piece.upcoming : piece.panels;
  for (int tile = 0, row = 0; tile < tiles; ++tile, prefetch += piece.depth / kRoundLines * step) {
    const int rows = CeilDiv(piece.rows - row, tiles - tile);
    const TileKernel kernel = piece.paired.model != nullptr
                                  ? KernelFor<true>(rows, kRows)
                                  : KernelFor<!kTargetHasDot>(rows, kRows);
    kernel(piece, {row, pairs, prefetch, step});
    row += rows;
  }
}

}  // namespace

void PairUp(const Bf16* values, int count, uint32_t* words, ExponentRange& range) {
  RangeFinder finder;
  const auto pair = [&](const Bf16* from) __attribute__((always_inline)) {
    const Words both = LoadWords(from);
    finder.Take(both);
    StoreWords(Or(ShiftLeft<16>(both), ShiftRight<16>(both)), words);
    words += kLanes;
  };
  int i = 0;
  for (; i + kPanel <= count; i += kPanel) pair(values + i);
  if (i < count) {
    Bf16 padded[kPanel] = {};
    std::copy(values + i, values + count, padded);
    pair(padded);
  }
  finder.Widen(range);
}

void MultiplyByDots(const PanelGemm& gemm) {
  alignas(kCacheLine) char pairs[kPieceDepth * kLine];
  for (int panel = 0; panel < gemm.num_panels; ++panel) {
    const char* const data = gemm.panels + panel * gemm.panel_bytes;
    const char* const next = panel + 1 < gemm.num_panels ? data + gemm.panel_bytes : gemm.upcoming;
    for (int k = 0; k < gemm.depth; k += kPieceDepth) {
      const int end = std::min(gemm.depth, k + kPieceDepth);
      PanelGemm piece = gemm.Steps(k, end - k);
      piece.panels = data + gemm.lines.Offset(k);
      piece.num_panels = 1;
      piece.sums += panel * kPanel;
      if (gemm.upcoming != nullptr) {
        piece.upcoming = end < gemm.depth ? data + gemm.lines.Offset(end) : next;
      }
      if (ProductsAreSafe(piece.paired.range, PairLines(piece, pairs)) && SumsAreSafe(piece)) {
        MultiplyPairs(piece, pairs);
      } else {
        piece.paired = {};
        Multiply(piece);
      }
    }
  }
}

LS_END_TARGET
