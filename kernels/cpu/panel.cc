// Packs panels and multiplies by them: the inner loops of GEMMs and of attention.
//
// Order: an output has one lane of one accumulator, which takes one fused multiply-add for each
// step along K, upward. Nothing else is rounded. tensor_core_panel.cc has the other arithmetics.
// May vary: the vector width, and how many rows and panels a tile of registers covers.

#include "kernels/cpu/panel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/cpu/context.h"
#include "kernels/cpu/dot_panel.h"
#include "kernels/cpu/row.h"
#include "kernels/cpu/tensor_core_panel.h"

LS_BEGIN_TARGET
namespace {

// A tile of few rows has few chains, so it takes several panels to hide the latency of a step.
constexpr int kMostPanels = 2;
// But a striped panel in main memory is kStripes streams already. Zen 3, with AVX2, reads four
// streams fastest, and Ice Lake eight.
constexpr int kMostStreamedPanels = kLanes == 8 ? 1 : 2;
// How far ahead each stream is requested. Twice as far is slower on Zen 3, and half as far on Zen 5
// and Emerald Rapids.
constexpr int kRoundsAhead = 8;

// The part of a GEMM that one set of accumulators covers.
struct Tile {
  const float* x;
  const char* panel;
  float* sums;
  // Moves on by `prefetch_step` bytes for each round of lines that the tile reads.
  const char* prefetch;
  int prefetch_step;
  int panel_step = 1;  // from each of its panels to the next
};

template <DType kType>
LS_INLINE void LoadLine(const char* line, Vec& low, Vec& high) {
  if constexpr (kType == DType::kBf16) {
    const Words words = LoadWords(line);
    low = AsVec(ShiftLeft<16>(words));
    high = AsVec(UpperHalves(words));
  } else {
    low = Load(reinterpret_cast<const float*>(line));
    high = Load(reinterpret_cast<const float*>(line) + kLanes);
  }
}

template <DType kType, int kRows, int kPanels>
void MultiplyTile(const PanelGemm& gemm, const Tile& tile) {
  constexpr int kLine = LineBytes(kType);
  const LineLayout lines = gemm.lines;
  const int64_t x_stride = gemm.x_stride;
  const int64_t panel_bytes = tile.panel_step * gemm.panel_bytes;
  const int64_t prefetch_step = tile.prefetch_step;

  Vec sums[kRows][2 * kPanels];
  const auto address = [&](int row, int v) {
    return tile.sums + row * gemm.sums_stride + v / 2 * tile.panel_step * kPanel + v % 2 * kLanes;
  };
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < 2 * kPanels; ++v) {
      sums[row][v] = gemm.resume ? Load(address(row, v)) : Splat(0);
    }
  }

  const float* x = tile.x;
  const char* round = tile.panel;
  const char* prefetch = tile.prefetch;
  const auto step = [&](const char* line) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int panel = 0; panel < kPanels; ++panel) {
      Vec low, high;
      LoadLine<kType>(line + panel * panel_bytes, low, high);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        const Vec factor = Splat(x[row * x_stride]);
        sums[row][2 * panel] = MulAdd(factor, low, sums[row][2 * panel]);
        sums[row][2 * panel + 1] = MulAdd(factor, high, sums[row][2 * panel + 1]);
      }
    }
    ++x;
  };
  for (int left = gemm.depth / kRoundLines; left > 0; --left) {
    int64_t slice = 0;
#pragma GCC unroll 1
    for (int stripe = 0; stripe < kStripes; ++stripe, slice += lines.stripe_bytes) {
      for (int i = 0; i < kSliceLines * kLine; i += kCacheLine) {
        for (int panel = 0; panel < kPanels; ++panel) {
          __builtin_prefetch(prefetch + slice + panel * panel_bytes + i);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSliceLines; ++i) step(round + slice + i * kLine);
    }
    round += lines.round_bytes;
    prefetch += prefetch_step;
  }
#pragma GCC unroll 1
  for (int i = 0; i < gemm.depth % kRoundLines; ++i) step(round + lines.Offset(i));

#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < 2 * kPanels; ++v) Store(sums[row][v], address(row, v));
  }
}

using TileKernel = void (*)(const PanelGemm&, const Tile&);

template <int kPanels, int... kRowsLessOne>
TileKernel KernelFor(DType dtype, int rows, std::integer_sequence<int, kRowsLessOne...>) {
  static constexpr TileKernel kBf16[] = {MultiplyTile<DType::kBf16, kRowsLessOne + 1, kPanels>...};
  static constexpr TileKernel kF32[] = {MultiplyTile<DType::kF32, kRowsLessOne + 1, kPanels>...};
  return (dtype == DType::kBf16 ? kBf16 : kF32)[rows - 1];
}

// Beside several panels, each row's element of x keeps a register too.
constexpr int MostRows(int panels) {
  return panels == 1 ? kTileRows : (kRegisters - 3) / (2 * panels + 1);
}

template <int kPanels>
TileKernel Kernel(DType dtype, int rows) {
  return KernelFor<kPanels>(dtype, rows, std::make_integer_sequence<int, MostRows(kPanels)>());
}

// The rows fit one tile, so each panel is read once and memory sets the pace. A tile's panels lie
// far apart, so that each of its streams runs on into the next tile's.
template <int kPanels>
void MultiplyFewRows(const PanelGemm& gemm, int first) {
  const bool streamed = gemm.upcoming != nullptr;
  const int step = streamed ? static_cast<int>(gemm.lines.round_bytes) : 0;
  if constexpr (MostRows(kPanels) > 0) {
    const bool fits =
        gemm.rows <= MostRows(kPanels) && (!streamed || kPanels <= kMostStreamedPanels);
    const int tiles = fits ? (gemm.num_panels - first) / kPanels : 0;
    for (int panel = first; panel < first + tiles; ++panel) {
      const char* data = gemm.panels + panel * gemm.panel_bytes;
      Kernel<kPanels>(gemm.dtype, gemm.rows)(gemm, {.x = gemm.x,
                                                    .panel = data,
                                                    .sums = gemm.sums + panel * kPanel,
                                                    .prefetch = data + kRoundsAhead * step,
                                                    .prefetch_step = step,
                                                    .panel_step = tiles});
    }
    first += tiles * kPanels;
  }
  if constexpr (kPanels > 1) MultiplyFewRows<kPanels / 2>(gemm, first);
}

// A panel stays in the cache for several tiles, each of which requests its share of the next one.
void MultiplyManyRows(const PanelGemm& gemm) {
  const int tiles = CeilDiv(gemm.rows, kTileRows);
  const int short_rows = gemm.rows / tiles;
  const int long_tiles = gemm.rows % tiles;
  const int step = gemm.upcoming != nullptr ? CeilDiv(gemm.lines.round_bytes, tiles) : 0;
  const int share = step > 0 ? gemm.depth / kRoundLines * gemm.lines.round_bytes / tiles : 0;

  for (int panel = 0; panel < gemm.num_panels; ++panel) {
    const char* data = gemm.panels + panel * gemm.panel_bytes;
    const char* next = panel + 1 < gemm.num_panels ? data + gemm.panel_bytes : gemm.upcoming;
    if (step == 0) next = data;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = short_rows + (tile < long_tiles ? 1 : 0);
      Kernel<1>(gemm.dtype, rows)(gemm,
                                  {.x = gemm.x + row * gemm.x_stride,
                                   .panel = data,
                                   .sums = gemm.sums + row * gemm.sums_stride + panel * kPanel,
                                   .prefetch = next + tile * share,
                                   .prefetch_step = step});
      row += rows;
    }
  }
}

template <DType kType, typename LineAt>
void PackPanelOf(const ScatteredRows& channels, const LineAt line_at) {
  const auto [rows, offset, depth] = channels;
  constexpr int kLine = LineBytes(kType);
  constexpr int kSize = kLine / kPanel;
  constexpr int kSteps = 16 / kSize;
  int k = 0;
  for (; k + kSteps <= depth; k += kSteps) {
    const std::array<Words, 4> low = LoadTransposed(rows, offset + k * kSize);
    const std::array<Words, 4> high = LoadTransposed(rows + kLanes, offset + k * kSize);
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      Words first = low[word];
      Words second = high[word];
      if constexpr (kType == DType::kBf16) {  // A word holds two steps of one channel.
        first = Or(And(low[word], SplatWord(0xffff)), ShiftLeft<16>(high[word]));
        second = Or(ShiftRight<16>(low[word]), UpperHalves(high[word]));
      }
      char* const to = line_at(k + word * kSteps / 4);
      StoreWords(first, to);
      StoreWords(second, to + 4 * kLanes);
    }
  }
  for (; k < depth; ++k) {
    char* const line = line_at(k);
    for (int channel = 0; channel < kPanel; ++channel) {
      std::memcpy(line + PlaceInLine(kType, channel) * kSize, rows[channel] + offset + k * kSize,
                  kSize);
    }
  }
}

LS_INLINE void PackLine(DType dtype, const char* channels, char* line) {
  if (dtype == DType::kBf16) {
    const Bf16* values = reinterpret_cast<const Bf16*>(channels);
    StoreWords(Or(ShiftRight<16>(AsWords(Load(values))), AsWords(Load(values + kLanes))), line);
  } else {
    std::memcpy(line, channels, LineBytes(DType::kF32));
  }
}

}  // namespace

void PackPanel(DType dtype, const ScatteredRows& channels, char* panel) {
  if (dtype == DType::kBf16) {
    PackPanelOf<DType::kBf16>(channels, [=](int k) { return panel + k * LineBytes(DType::kBf16); });
  } else {
    PackPanelOf<DType::kF32>(channels, [=](int k) { return panel + k * LineBytes(DType::kF32); });
  }
}

void PackPanel(DType dtype, const ScatteredRows& channels, char* panel, const LineLayout& lines) {
  const auto line_at = [=](int k) { return panel + lines.Offset(k); };
  if (dtype == DType::kBf16) {
    PackPanelOf<DType::kBf16>(channels, line_at);
  } else {
    PackPanelOf<DType::kF32>(channels, line_at);
  }
}

void PackLines(DType dtype, const ScatteredRows& steps, int num_lines, char* first_line,
               int64_t panel_bytes) {
  const auto [rows, offset, count] = steps;
  const int line_bytes = LineBytes(dtype);
  const int whole = count / kPanel;
  for (int i = 0; i < num_lines; ++i) {
    const char* from = rows[i] + offset;
    char* line = first_line + i * line_bytes;
    for (int panel = 0; panel < whole; ++panel, from += line_bytes, line += panel_bytes) {
      PackLine(dtype, from, line);
    }
    if (count % kPanel == 0) continue;
    alignas(float) char padded[LineBytes(DType::kF32)] = {};
    std::memcpy(padded, from, count % kPanel * SizeOf(dtype));
    PackLine(dtype, padded, line);
  }
}

void Multiply(const PanelGemm& gemm) {
  if (gemm.arithmetic != Arithmetic::kFma) {
    MultiplyAsTensorCores(gemm);
  } else if (gemm.paired.words != nullptr) {
    MultiplyByDots(gemm);
  } else if (gemm.rows <= kTileRows) {
    MultiplyFewRows<kMostPanels>(gemm, 0);
  } else {
    MultiplyManyRows(gemm);
  }
}

LS_END_TARGET
