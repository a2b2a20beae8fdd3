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
#include "kernels/cpu/row.h"
#include "kernels/cpu/tensor_core_panel.h"

LS_BEGIN_TARGET
namespace {

// A row has two accumulators. The other registers hold a line, an element of x and a mask.
constexpr int kTileRows = kRegisters == 16 ? 6 : 12;

// A core reads memory fastest in many streams: 26 GB/s in two and 31 in eight, on two Ice Lake
// cores. So a tile of few rows takes as many panels as there are registers for.
constexpr int kMostPanels = 8;
// How much of such a tile's panels, in all, is requested ahead of it.
constexpr int kStreamAheadBytes = 4096;

// The part of a GEMM that one set of accumulators covers.
struct Tile {
  const float* x;
  const char* panel;
  float* sums;
  // Moves on by `prefetch_step` bytes for each cache line that the tile reads.
  const char* prefetch;
  int prefetch_step;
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
  constexpr int kStepsPerPrefetch = std::max(1, kCacheLine / kLine);
  constexpr int kPrefetchesPerStep = std::max(1, kLine / kCacheLine);
  const int64_t x_stride = gemm.x_stride;
  const int64_t panel_bytes = gemm.panel_bytes;
  const int64_t prefetch_step = tile.prefetch_step;

  Vec sums[kRows][2 * kPanels];
  const auto address = [&](int row, int v) {
    return tile.sums + row * gemm.sums_stride + v * kLanes;
  };
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < 2 * kPanels; ++v) {
      sums[row][v] = gemm.resume ? Load(address(row, v)) : Splat(0);
    }
  }

  const float* x = tile.x;
  const char* line = tile.panel;
  const char* prefetch = tile.prefetch;
  const auto step = [&]() __attribute__((always_inline)) {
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
    line += kLine;
  };
  int left = gemm.depth;
  for (; left >= kStepsPerPrefetch; left -= kStepsPerPrefetch) {
    for (int i = 0; i < kPrefetchesPerStep; ++i, prefetch += prefetch_step) {
      for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(prefetch + panel * panel_bytes);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kStepsPerPrefetch; ++i) step();
  }
  for (; left > 0; --left) step();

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

// The rows fit one tile, so each panel is read once and memory sets the pace.
template <int kPanels>
void MultiplyFewRows(const PanelGemm& gemm, int panel) {
  const bool streamed = gemm.upcoming != nullptr;
  if constexpr (MostRows(kPanels) > 0) {
    for (; gemm.rows <= MostRows(kPanels) && panel + kPanels <= gemm.num_panels; panel += kPanels) {
      const char* data = gemm.panels + panel * gemm.panel_bytes;
      Kernel<kPanels>(gemm.dtype, gemm.rows)(
          gemm, {.x = gemm.x,
                 .panel = data,
                 .sums = gemm.sums + panel * kPanel,
                 .prefetch = streamed ? data + kStreamAheadBytes / kPanels : data,
                 .prefetch_step = streamed ? kCacheLine : 0});
    }
  }
  if constexpr (kPanels > 1) MultiplyFewRows<kPanels / 2>(gemm, panel);
}

// A panel stays in the cache for several tiles, each of which requests its share of the next one.
void MultiplyManyRows(const PanelGemm& gemm) {
  const int tiles = CeilDiv(gemm.rows, kTileRows);
  const int short_rows = gemm.rows / tiles;
  const int long_tiles = gemm.rows % tiles;
  const int step = gemm.upcoming != nullptr ? CeilDiv(kCacheLine, tiles) : 0;
  const int share = step > 0 ? gemm.depth * LineBytes(gemm.dtype) / tiles : 0;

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

template <DType kType>
void PackPanelOf(const ScatteredRows& channels, char* panel) {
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
      StoreWords(first, panel);
      StoreWords(second, panel + 4 * kLanes);
      panel += 8 * kLanes;
    }
  }
  for (; k < depth; ++k, panel += kLine) {
    for (int channel = 0; channel < kPanel; ++channel) {
      std::memcpy(panel + PlaceInLine(kType, channel) * kSize, rows[channel] + offset + k * kSize,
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
  (dtype == DType::kBf16 ? PackPanelOf<DType::kBf16> : PackPanelOf<DType::kF32>)(channels, panel);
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
  } else if (gemm.rows <= kTileRows) {
    MultiplyFewRows<kMostPanels>(gemm, 0);
  } else {
    MultiplyManyRows(gemm);
  }
}

LS_END_TARGET
