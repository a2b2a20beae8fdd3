// Dense, grouped and block-diagonal GEMMs.
//
// Order: one fp32 accumulator an output, from +0 and upward along K (panel.cc). Between two blocks
// of K it rests in memory, unrounded. The bias is added last.
// Rounding: the output is rounded to its type. A gated GEMM also rounds gate and up, and then as
// kernels/swiglu.h states.
// May vary: every block size below, and which thread takes a block.

#include <algorithm>
#include <span>

#include "kernels/cpu/dot_panel.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/quantized.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

// A thread upcasts a block of x, which stays in its L2 cache while the panels pass by.
constexpr int kBlockRows = 96;
constexpr int kBlockCols = 512;
constexpr int kBlockElements = 48 * 1024;  // of x
constexpr int kMaxDepth = 4096;
// A plain weight is packed so many columns at a time.
constexpr int kStripCols = 64;

// Rows a power of two apart would compete for the same cache sets.
constexpr int kRowPadding = kCacheLine / sizeof(float);
constexpr int kSumsStride = kBlockCols + kRowPadding;

static_assert(kBlockCols % kStripCols == 0 && kStripCols % kPanel == 0);
static_assert(kMxBlock % kPanel == 0 && kMxBlock % kRoundLines == 0 &&
              kDequantizedBytes <= sizeof(float) * kMaxDepth * kStripCols);

struct Factor {
  const Weight* weight;
  const float* bias;
};

// A MatMul has one factor, and a GatedMatMul has gate and up.
struct Gemm {
  Matrix x;
  std::span<const Factor> factors;
  RowGroups groups;
  Matrix out;
  float limit = kInfinity;
  SwiGluForm form = SwiGluForm::kSilu;
  // In a block-diagonal GEMM every row takes every group, at columns so far apart.
  bool diagonal = false;
  int x_step = 0;
  int out_step = 0;
};

// Output rows that take the same matrix.
struct RowBlock {
  int group;
  int first;
  int count;
};

struct Block {
  RowBlock rows;
  int first_col;
  int cols;
};

// A GEMM's blocks: each block of rows, cut into the same blocks of columns.
struct Grid {
  int size() const { return static_cast<int>(row_blocks.size()) * col_blocks; }
  Block operator[](int index) const {
    const auto edge = [&](int64_t col_block) {
      return std::min<int>(cols, col_block * CeilDiv(cols, kPanel) / col_blocks * kPanel);
    };
    const int first_col = edge(index % col_blocks);
    return {row_blocks[index / col_blocks], first_col, edge(index % col_blocks + 1) - first_col};
  }

  std::span<const RowBlock> row_blocks;
  int cols;
  int col_blocks;
};

struct Workspace {
  float* x;
  uint32_t* paired_x;
  float* sums[2];  // for each factor
  char* panels;    // a strip of a plain weight, or a piece of a quantised one
};

Workspace LayOut(Arena& arena) {
  return {.x = arena.Take<float>(kBlockElements + kBlockRows * kRowPadding),
          .paired_x = arena.Take<uint32_t>((kBlockElements + kBlockRows * kRowPadding) / 2),
          .sums = {arena.Take<float>(kBlockRows * kSumsStride),
                   arena.Take<float>(kBlockRows * kSumsStride)},
          .panels = arena.Take<char>(sizeof(float) * kMaxDepth * kStripCols)};
}

const char* PackedLine(const Weight& weight, const Block& block, int k) {
  return static_cast<const char*>(weight.GroupData(block.rows.group)) +
         PackedLayout(weight).Offset(block.first_col / kPanel, k);
}

// Packs a strip at a time, and so goes through the same inner loop as a packed weight.
void MultiplyByPlain(PanelGemm gemm, const Matrix& weight, const Block& block, int k,
                     char* panels) {
  gemm.panels = panels;
  gemm.panel_bytes = gemm.depth * LineBytes(weight.dtype);
  for (int strip = 0; strip < block.cols; strip += kStripCols, gemm.sums += kStripCols) {
    gemm.num_panels = CeilDiv(std::min(kStripCols, block.cols - strip), kPanel);
    for (int panel = 0; panel < gemm.num_panels; ++panel) {
      const int first = block.first_col + strip + panel * kPanel;
      const char* rows[kPanel];
      for (int i = 0; i < kPanel; ++i) {
        rows[i] = static_cast<const char*>(weight.Address(std::min(first + i, weight.rows - 1), k));
      }
      PackPanel(weight.dtype, {rows, 0, gemm.depth}, panels + panel * gemm.panel_bytes);
    }
    Multiply(gemm);
  }
}

void Accumulate(const Context& context, const Gemm& gemm, const Block& block,
                const Workspace& workspace) {
  const int total_depth = gemm.x.cols;
  const int deepest = std::min(kMaxDepth, kBlockElements / block.rows.count / kMxBlock * kMxBlock);
  const int block_depth = RoundUp(CeilDiv(total_depth, CeilDiv(total_depth, deepest)), kMxBlock);
  const int x_stride = block_depth + kRowPadding;
  const int x_col = block.rows.group * gemm.x_step;
  const int factors = static_cast<int>(gemm.factors.size());
  const bool dots = gemm.x.dtype == DType::kBf16 && total_depth % 2 == 0 &&
                    block.rows.count >= context.dot.least_rows;

  for (int k = 0; k < total_depth; k += block_depth) {
    const int depth = std::min(block_depth, total_depth - k);
    PairedRows paired{.words = dots ? workspace.paired_x : nullptr, .model = context.dot.model};
    for (int i = 0; i < block.rows.count; ++i) {
      const int row = block.rows.first + i;
      const int source = gemm.groups.sources != nullptr ? gemm.groups.sources[row] : row;
      Convert(Row(gemm.x, source, x_col + k), Row(workspace.x + i * x_stride), depth);
      if (!dots) continue;
      PairUp(static_cast<const Bf16*>(gemm.x.Address(source, x_col + k)), depth,
             workspace.paired_x + i * x_stride / 2, paired.range);
    }
    for (int factor = 0; factor < factors; ++factor) {
      const Weight& weight = *gemm.factors[factor].weight;
      PanelGemm part{.arithmetic = context.ArithmeticOf(gemm.x.dtype),
                     .x = workspace.x,
                     .x_stride = x_stride,
                     .rows = block.rows.count,
                     .depth = depth,
                     .paired = paired,
                     .dtype = weight.dtype,
                     .sums = workspace.sums[factor],
                     .sums_stride = kSumsStride,
                     .resume = k > 0};
      if (!weight.packed) {
        MultiplyByPlain(part, weight.Group(block.rows.group), block, k, workspace.panels);
        continue;
      }
      part.num_panels = CeilDiv(block.cols, kPanel);
      if (weight.quantization.enabled()) {
        MultiplyByQuantized(part, {weight, block.rows.group, block.first_col / kPanel, k},
                            workspace.panels);
        continue;
      }
      part.panels = PackedLine(weight, block, k);
      const PackedLayout layout(weight);
      part.panel_bytes = layout.panel_bytes;
      part.lines = layout.lines;
      part.upcoming = factor + 1 < factors ? PackedLine(*gemm.factors[factor + 1].weight, block, k)
                                           : PackedLine(*gemm.factors[0].weight, block, k + depth);
      Multiply(part);
    }
  }
}

void StoreBlock(const Gemm& gemm, const Block& block, const Workspace& workspace) {
  const DType dtype = gemm.out.dtype;
  const bool gated = gemm.factors.size() == 2;
  const float limit = gemm.limit;
  const SwiGluForm form = gemm.form;
  const int first_col = block.rows.group * gemm.out_step + block.first_col;
  const int first_bias = block.rows.group * gemm.groups.bias_stride + block.first_col;
  for (int row = 0; row < block.rows.count; ++row) {
    const auto biased = [&](int factor, int i, int n) {
      const Vec sums = Load(workspace.sums[factor] + row * kSumsStride + i);
      const float* bias = gemm.factors[factor].bias;
      return bias != nullptr ? sums + Row(bias + first_bias).Get(i, n) : sums;
    };
    const Row out(gemm.out, block.rows.first + row, first_col);
    ForEachVector(block.cols, [&](int i, int n) {
      const Vec first = biased(0, i, n);
      out.Set(i, n,
              gated ? SwiGluOf(RoundTo(dtype, first), RoundTo(dtype, biased(1, i, n)), limit, form,
                               dtype)
                    : first);
    });
  }
}

// Cuts each group's rows into blocks of about equal size.
std::span<const RowBlock> PlanRowBlocks(const Gemm& gemm, Scratch& scratch) {
  const int32_t* offsets = gemm.groups.offsets;
  const int groups = offsets != nullptr || gemm.diagonal ? gemm.factors[0].weight->groups : 1;

  const auto layout = [&](Arena& arena) {
    const int full_blocks = gemm.out.rows / kBlockRows;
    return arena.Take<RowBlock>(groups + full_blocks * (gemm.diagonal ? groups : 1));
  };
  scratch.Reserve(layout);
  RowBlock* const blocks = scratch.Get(layout);
  size_t count = 0;
  for (int group = 0; group < groups; ++group) {
    const int first = offsets != nullptr ? offsets[group] : 0;
    const int end = offsets != nullptr ? offsets[group + 1] : gemm.out.rows;
    for (int row = first; row < end; row += blocks[count++].count) {
      blocks[count] = {group, row, CeilDiv(end - row, CeilDiv(end - row, kBlockRows))};
    }
  }
  return {blocks, count};
}

// Wide blocks read memory fastest. They are narrowed only so that the threads get as many each.
Grid PlanGrid(std::span<const RowBlock> row_blocks, int cols, int threads) {
  const int count = static_cast<int>(row_blocks.size());
  const int blocks = RoundUp(count * CeilDiv(cols, kBlockCols), threads);
  return {row_blocks, cols, std::min(blocks / count, CeilDiv(cols, kPanel))};
}

void Run(Context& context, const Gemm& gemm) {
  if (gemm.out.rows == 0 || gemm.out.cols == 0) return;
  const std::span<const RowBlock> row_blocks = PlanRowBlocks(gemm, context.shared);
  if (row_blocks.empty()) return;
  const Grid grid = PlanGrid(row_blocks, gemm.out.cols, context.pool.threads());
  context.per_thread.Reserve(LayOut);

  // Reading a line from memory takes about as long as using it for eight rows.
  const int64_t rows = std::max<int64_t>(8, gemm.out.rows / std::ssize(row_blocks));
  Loop loop = LoopOver(grid.size(), rows * gemm.x.cols * CeilDiv(grid[0].cols, kPanel));
  loop.max_chunk = 1;
  context.pool.Run(loop, [&](int begin, int end, int thread) {
    const Workspace workspace = context.per_thread.Get(LayOut, thread);
    for (int i = begin; i < end; ++i) {
      const Block block = grid[i];
      Accumulate(context, gemm, block, workspace);
      StoreBlock(gemm, block, workspace);
    }
  });
}

}  // namespace

void MatMul(Context& context, const MatMulArgs& args) {
  const Factor factors[] = {{&args.weight, args.bias}};
  Run(context, {args.x, factors, args.groups, args.out});
}

void GatedMatMul(Context& context, const GatedMatMulArgs& args) {
  const Factor factors[] = {{&args.gate, args.gate_bias}, {&args.up, args.up_bias}};
  Run(context, {args.x, factors, args.groups, args.out, args.limit, args.form});
}

void BlockMatMul(Context& context, const BlockMatMulArgs& args) {
  const Factor factors[] = {{&args.weight, nullptr}};
  Run(context, {.x = args.x.Cols(0, args.weight.cols),
                .factors = factors,
                .out = args.out.Cols(0, args.weight.rows),
                .diagonal = true,
                .x_step = args.x_step,
                .out_step = args.out_step});
}

LS_END_TARGET
