// GEMMs by a quantised weight. A few rows of fused multiply-adds use each line as it is
// dequantised. Otherwise a piece of a panel is dequantised into the L1 cache, and goes through the
// inner loop of bf16 weights.
//
// Order: that of panel.cc. Between two pieces a sum rests in memory, unrounded.
// Rounding: dequantize.h.
// May vary: the vector width, the pieces, and which of the two ways a GEMM takes.

#include <algorithm>
#include <utility>

#include "kernels/cpu/dequantize.h"
#include "kernels/cpu/quantized.h"

LS_BEGIN_TARGET
namespace {

constexpr int kLine = LineBytes(DType::kBf16);
constexpr int kPieceDepth = kDequantizedBytes / kLine;
// The tables take about half of 16 registers.
constexpr int kFewRows = kRegisters == 16 ? 4 : 6;

static_assert(kPieceDepth % kMxBlock == 0 && kMxBlock % kRunSteps == 0);

struct LineWriter {
  LS_INLINE void Take(Words values) {
    StoreWords(values, line);
    line += kLine;
  }
  LS_INLINE void Take(Vec low, Vec high) { Take(Or(ShiftRight<16>(AsWords(low)), AsWords(high))); }

  char* line;
};

template <int kRows>
struct Accumulator {
  LS_INLINE void Take(Words line) { Take(AsVec(ShiftLeft<16>(line)), AsVec(UpperHalves(line))); }
  LS_INLINE void Take(Vec low, Vec high) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = Splat(x[row * x_stride]);
      sums[row][0] = MulAdd(factor, low, sums[row][0]);
      sums[row][1] = MulAdd(factor, high, sums[row][1]);
    }
    ++x;
  }

  const float* x;
  int64_t x_stride;
  Vec sums[kRows][2];
};

// Both take a GEMM by one panel.

template <ScaleForm kForm, int kRows>
void MultiplyDirectly(const PanelGemm& gemm, const CodeRange& range) {
  Accumulator<kRows> sink{gemm.x, gemm.x_stride};
  const auto address = [&](int v) { return gemm.sums + v / 2 * gemm.sums_stride + v % 2 * kLanes; };
#pragma GCC unroll 16
  for (int v = 0; v < 2 * kRows; ++v) {
    sink.sums[v / 2][v % 2] = gemm.resume ? Load(address(v)) : Splat(0);
  }
  DequantizeRange<kForm>(range, sink);
#pragma GCC unroll 16
  for (int v = 0; v < 2 * kRows; ++v) Store(sink.sums[v / 2][v % 2], address(v));
}

template <ScaleForm kForm>
void MultiplyByPiece(const PanelGemm& gemm, const CodeRange& range) {
  LineWriter sink{const_cast<char*>(gemm.panels)};
  DequantizeRange<kForm>(range, sink);
  Multiply(gemm);
}

using Kernel = void (*)(const PanelGemm&, const CodeRange&);

// Entry 0 takes any number of rows.
template <ScaleForm kForm, int... kRowsLessOne>
Kernel KernelOf(int rows, std::integer_sequence<int, kRowsLessOne...>) {
  static constexpr Kernel kKernels[] = {MultiplyByPiece<kForm>,
                                        MultiplyDirectly<kForm, kRowsLessOne + 1>...};
  return kKernels[rows];
}

Kernel KernelFor(ScaleForm form, int rows) {
  constexpr auto kRows = std::make_integer_sequence<int, kFewRows>();
  return form == ScaleForm::kTables      ? KernelOf<ScaleForm::kTables>(rows, kRows)
         : form == ScaleForm::kRowTables ? KernelOf<ScaleForm::kRowTables>(rows, kRows)
         : form == ScaleForm::kFloats    ? KernelOf<ScaleForm::kFloats>(rows, kRows)
                                         : KernelOf<ScaleForm::kExponents>(rows, kRows);
}

}  // namespace

void MultiplyByQuantized(const PanelGemm& gemm, const QuantizedPanels& from, char* buffer) {
  const QuantizedLayout layout(from.weight);
  const char* const data = static_cast<const char*>(from.weight.GroupData(from.group));
  const int block_cols = from.weight.quantization.block_cols;
  // Spare lines at the end can be left out only if they are stored.
  const bool direct = gemm.arithmetic == Arithmetic::kFma && gemm.rows <= kFewRows &&
                      gemm.depth % UnitSteps(layout.form()) == 0;
  const Kernel kernel = KernelFor(layout.form(), direct ? gemm.rows : 0);
  const int depth = direct ? gemm.depth : kPieceDepth;

  for (int i = 0; i < gemm.num_panels; ++i) {
    const int panel = from.first_panel + i;
    for (int done = 0; done < gemm.depth; done += depth) {
      const int k = from.k + done;
      PanelGemm piece = gemm.Steps(done, std::min(depth, gemm.depth - done));
      piece.panels = buffer;
      piece.num_panels = 1;
      piece.sums += i * kPanel;
      piece.upcoming = data + (done + depth < gemm.depth ? layout.CodesAt(panel, k + depth)
                                                         : layout.CodesAt(panel + 1, from.k));
      kernel(piece, {.codes = data + layout.CodesAt(panel, k),
                     .scales = data + layout.ScalesAt(panel, k / block_cols),
                     .marks = reinterpret_cast<const RunMarks*>(data + layout.MarksAt(panel, k)),
                     .steps = piece.depth,
                     .first_run = block_cols - k % block_cols,
                     .block_cols = block_cols});
    }
  }
}

LS_END_TARGET
