// The panel: the layout in which every GEMM reads its right-hand side.
//
// A panel holds kPanel output channels, as one line of kPanel elements for each step along K. An
// fp32 line has the channels in order. In a bf16 line, 32-bit word i has channel i in its lower
// half and channel kLanes + i in its upper half, so a shift and a mask upcast one load to two
// vectors.
//
// Most cores read memory fastest in several streams at once, and a tile of many rows has registers
// for one panel only. So on those a packed weight is kStripes long stripes, each with a part of
// every panel. A panel deals its lines to them in turn, a slice at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/simd.h"
#include "kernels/views.h"

LS_BEGIN_TARGET

inline constexpr int kPanel = 2 * kLanes;

constexpr int LineBytes(DType dtype) { return kPanel * (dtype == DType::kBf16 ? 2 : 4); }

// Which element of a line holds `channel`.
constexpr int PlaceInLine(DType dtype, int channel) {
  return dtype == DType::kBf16 ? channel % kLanes * 2 + channel / kLanes : channel;
}

inline constexpr int kStripes = 4;
inline constexpr int kSliceLines = std::max(2, kCacheLine / LineBytes(DType::kBf16));
inline constexpr int kRoundLines = kStripes * kSliceLines;

// Where the lines of a panel lie, from its first one. A round is one slice in each stripe.
struct LineLayout {
  static constexpr LineLayout Consecutive(DType dtype) {
    return {LineBytes(dtype), kSliceLines * LineBytes(dtype), kRoundLines * LineBytes(dtype)};
  }

  constexpr int64_t Offset(int line) const {
    return line / kRoundLines * round_bytes + line / kSliceLines % kStripes * stripe_bytes +
           line % kSliceLines * line_bytes;
  }

  int line_bytes;
  int64_t stripe_bytes;  // from one slice to the next
  int64_t round_bytes;   // from one slice to the next in the same stripe
};

// Zen 5, the first of AMD's CPUs with VP2INTERSECT, reads stripes a third slower than one stream.
inline bool WeightsAreStriped() {
#if defined(__x86_64__)
  return kLanes != 16 || !__builtin_cpu_is("amd") || !__builtin_cpu_supports("avx512vp2intersect");
#else
  return true;
#endif
}

// One matrix of a packed weight.
struct PackedLayout {
  PackedLayout(DType dtype, int rows, int cols) : lines(LineLayout::Consecutive(dtype)) {
    const int slice_bytes = kSliceLines * lines.line_bytes;
    if (WeightsAreStriped()) lines.round_bytes = slice_bytes;
    panel_bytes = CeilDiv(cols, kRoundLines) * lines.round_bytes;
    bytes = CeilDiv(rows, kPanel) * panel_bytes;
    if (!WeightsAreStriped()) return;
    lines.stripe_bytes = bytes + kGapSlices * slice_bytes;
    bytes = kStripes * lines.stripe_bytes;
  }
  explicit PackedLayout(const Weight& weight)
      : PackedLayout(weight.dtype, weight.rows, weight.cols) {}

  // Stripes a power of two apart would compete for the same cache sets.
  static constexpr int kGapSlices = 5;

  int64_t Offset(int panel, int line = 0) const { return panel * panel_bytes + lines.Offset(line); }

  LineLayout lines;
  int64_t panel_bytes;  // from one panel to the next
  int64_t bytes;
};

// `count` elements at `offset` bytes into each of some rows, which may lie anywhere.
struct ScatteredRows {
  const char* const* rows;
  int offset;
  int count;
};

// The rows of one panel of a weight, among the `count` that the host gives from `first_row` on.
// Those that it does not give are null, and the weight's last row fills up its last panel.
struct PanelRows {
  PanelRows(const Weight& weight, int panel, int first_row, int count, const void* host,
            int64_t row_bytes) {
    for (int channel = 0; channel < kPanel; ++channel) {
      const int row = std::min(panel * kPanel + channel, weight.rows - 1) - first_row;
      const bool given = row >= 0 && row < count;
      rows[channel] = given ? static_cast<const char*>(host) + row * row_bytes : nullptr;
    }
  }
  bool complete() const { return rows[0] != nullptr && rows[kPanel - 1] != nullptr; }

  const char* rows[kPanel];
};

// Makes one panel whose channels are kPanel rows. Without a layout its lines are consecutive.
void PackPanel(DType dtype, const ScatteredRows& channels, char* panel);
void PackPanel(DType dtype, const ScatteredRows& channels, char* panel, const LineLayout& lines);

// Makes `num_lines` lines, one of each row, in as many panels as a row fills. The channels beyond a
// row's end are zero.
void PackLines(DType dtype, const ScatteredRows& steps, int num_lines, char* first_line,
               int64_t panel_bytes);

// A row has two accumulators. The other registers hold a line, an element of x and a mask.
inline constexpr int kTileRows = kRegisters == 16 ? 6 : 12;

// The biased exponents of some bf16 values, other than zeros.
struct ExponentRange {
  int least = 255;
  int greatest = 0;
};

// The rows of x once more, for the bf16 dot instruction: two steps to a word, at half the stride.
struct PairedRows {
  const uint32_t* words = nullptr;
  ExponentRange range;
  DotModel model = nullptr;
};

// sums[row][channel] is a chain of the arithmetic's steps, upward along `depth`.
struct PanelGemm {
  // The GEMM over `count` steps from `first` on, which is even. The caller moves the panels.
  PanelGemm Steps(int first, int count) const {
    PanelGemm part = *this;
    part.x += first;
    if (paired.words != nullptr) part.paired.words += first / 2;
    part.depth = count;
    part.resume = resume || first > 0;
    return part;
  }

  Arithmetic arithmetic = Arithmetic::kFma;  // any other needs bf16 values, in x too

  const float* x = nullptr;  // [rows, depth]
  int x_stride = 0;
  int rows = 0;
  int depth = 0;
  PairedRows paired;  // optional

  DType dtype = DType::kBf16;
  const char* panels = nullptr;
  int64_t panel_bytes = 0;  // from one panel to the next
  int num_panels = 0;
  LineLayout lines = LineLayout::Consecutive(dtype);

  float* sums = nullptr;  // [rows, num_panels * kPanel]
  int sums_stride = 0;
  bool resume = false;  // the chains go on from `sums`, instead of starting at +0

  // Not null if the panels come from main memory: the panel that the caller reads after them.
  const char* upcoming = nullptr;
};

void Multiply(const PanelGemm& gemm);

LS_END_TARGET
