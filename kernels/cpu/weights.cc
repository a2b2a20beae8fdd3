// Writes packed weights, and reads rows back out of them. Nothing is computed or rounded.
//
// The channels that fill up a weight's last panel repeat its last row. Their sums are dropped, but
// leftover bits could be subnormal numbers, which are slow.

#include <cstring>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/panel.h"

LS_BEGIN_TARGET
namespace {

char* PanelAt(const Weight& weight, int group, int panel) {
  return static_cast<char*>(weight.GroupData(group)) + PackedLayout(weight).Offset(panel);
}

// One row of a packed weight has an element in every line of its panel.
char* RowInPanel(const Weight& weight, int group, int row) {
  return PanelAt(weight, group, row / kPanel) +
         PlaceInLine(weight.dtype, row % kPanel) * SizeOf(weight.dtype);
}

void CopyElement(DType dtype, const void* from, void* to) {
  if (dtype == DType::kBf16) {
    std::memcpy(to, from, sizeof(Bf16));
  } else {
    std::memcpy(to, from, sizeof(float));
  }
}

void WritePanel(const Weight& weight, int group, int panel, int first_row, const Matrix& host) {
  const PanelRows given(weight, panel, first_row, host.rows, host.data,
                        host.stride * SizeOf(host.dtype));
  const char* const* rows = given.rows;
  const LineLayout lines = PackedLayout(weight).lines;
  if (given.complete()) {
    PackPanel(weight.dtype, {rows, 0, weight.cols}, PanelAt(weight, group, panel), lines);
    return;
  }
  for (int channel = 0; channel < kPanel; ++channel) {
    if (rows[channel] == nullptr) continue;
    char* const to = RowInPanel(weight, group, panel * kPanel + channel);
    for (int k = 0; k < weight.cols; ++k) {
      CopyElement(weight.dtype, rows[channel] + k * SizeOf(weight.dtype), to + lines.Offset(k));
    }
  }
}

}  // namespace

// Both types take as many elements.
int64_t PackedSize(int rows, int cols) {
  return PackedLayout(DType::kBf16, rows, cols).bytes / SizeOf(DType::kBf16);
}

void WriteWeight(Context& context, const Weight& weight, int group, int first_row,
                 const Matrix& host) {
  if (host.rows == 0) return;
  const int first_panel = first_row / kPanel;
  const int panels = CeilDiv(first_row + host.rows, kPanel) - first_panel;
  context.pool.Run(LoopOver(panels, weight.cols * kPanel / 4), [&](int begin, int end, int) {
    for (int i = begin; i < end; ++i) WritePanel(weight, group, first_panel + i, first_row, host);
  });
}

void Embed(Context& context, const EmbedArgs& args) {
  const Weight& table = args.table;
  if (!table.packed) {
    CopyRows(context, {.count = args.out.rows,
                       .from = table.Group(0),
                       .from_rows = args.token_ids,
                       .to = args.out});
    return;
  }
  const LineLayout lines = PackedLayout(table).lines;
  context.pool.Run(LoopOver(args.out.rows, 4 * table.cols), [&](int begin, int end, int) {
    for (int row = begin; row < end; ++row) {
      const char* const from = RowInPanel(table, 0, args.token_ids[row]);
      for (int k = 0; k < table.cols; ++k) {
        CopyElement(table.dtype, from + lines.Offset(k), args.out.Address(row, k));
      }
    }
  });
}

LS_END_TARGET
