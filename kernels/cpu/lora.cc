// Merging a LoRA adapter into a weight.
//
// Order: one accumulator an output, which runs upward along the rank.
// Rounding: fused multiply-adds in fp32, then to the output type.
// May vary: the vector width, the rows of a tile, and which thread takes it.

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"
#include "kernels/ops.h"
#include "kernels/views.h"

LS_BEGIN_TARGET
namespace {

// They share each load of `down`, and give a core as many independent sums as it can run at once.
constexpr int kLoraRows = 8;

void MergeRows(const MergeLoraArgs& args, const Matrix& down, int first, int count) {
  const float* up[kLoraRows];
  for (int row = 0; row < kLoraRows; ++row) {
    up[row] = static_cast<const float*>(args.up.Address(first + std::min(row, count - 1)));
  }
  const Vec scale = Splat(args.scale);
  const Vec zero = Splat(0);
  ForEachVector(args.out.cols, [&](int i, int n) {
    Vec sums[kLoraRows];
    for (Vec& sum : sums) sum = zero;
    for (int k = 0; k < down.rows; ++k) {
      const Vec factor = Row(static_cast<const float*>(down.Address(k))).Get(i, n);
#pragma GCC unroll 8
      for (int row = 0; row < kLoraRows; ++row) {
        sums[row] = MulAdd(Splat(up[row][k]), factor, sums[row]);
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kLoraRows; ++row) {
      if (row >= count) break;
      const Vec weight = Row(args.weight, first + row).Get(i, n);
      const Vec merged = IfThenElse(Eq(sums[row], zero), weight, MulAdd(scale, sums[row], weight));
      Row(args.out, first + row).Set(i, n, merged);
    }
  });
}

}  // namespace

void MergeLora(Context& context, const MergeLoraArgs& args) {
  const int rank = args.up.cols;
  const int outputs = args.out.rows / args.groups;
  const int tiles = CeilDiv(outputs, kLoraRows);
  const Loop loop = LoopOver(args.groups * tiles, int64_t{args.out.cols} * (rank + kLoraRows) / 2);
  context.pool.Run(loop, [&](int begin, int end, int) {
    for (int tile = begin; tile < end; ++tile) {
      const int group = tile / tiles;
      const int row = tile % tiles * kLoraRows;
      MergeRows(args, args.down.Rows(group * rank, rank), group * outputs + row,
                std::min(kLoraRows, outputs - row));
    }
  });
}

LS_END_TARGET
