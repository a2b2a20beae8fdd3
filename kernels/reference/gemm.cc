// GEMMs. Each output has one accumulator, which starts at +0 and runs upward along K.
// The bias is added last.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {

void ReferenceOps::MatMul(const MatMulArgs& args) {
  const RowGroups& groups = args.groups;
  for (int group = 0; group < args.weight.groups; ++group) {
    const int first = groups.offsets != nullptr ? groups.offsets[group] : 0;
    const int end = groups.offsets != nullptr ? groups.offsets[group + 1] : args.out.rows;
    Matrix weight = args.weight.Group(group);
    std::vector<Bf16> values;
    if (args.weight.quantization.enabled() && first < end) {
      values = ReferencePacker::Dequantized(args.weight, group);
      weight.data = values.data();
    }
    const int first_bias = group * groups.bias_stride;
    for (int row = first; row < end; ++row) {
      const void* x = args.x.Address(groups.sources != nullptr ? groups.sources[row] : row);
      for (int col = 0; col < weight.rows; ++col) {
        const float sum =
            reference::Dot(arithmetic_, weight.dtype, x, weight.Address(col), weight.cols, 0.0f);
        args.out.Set(row, col, args.bias != nullptr ? sum + args.bias[first_bias + col] : sum);
      }
    }
  }
}

void ReferenceOps::SwiGlu(const SwiGluArgs& args) {
  for (int row = 0; row < args.out.rows; ++row) {
    for (int col = 0; col < args.out.cols; ++col) {
      args.out.Set(row, col,
                   SwiGluOf(args.gate.Get(row, col), args.up.Get(row, col), args.limit, args.form,
                            args.out.dtype));
    }
  }
}

void ReferenceOps::GatedMatMul(const GatedMatMulArgs& args) {
  const Matrix& out = args.out;
  std::vector<float> storage(static_cast<size_t>(out.rows) * out.cols);
  const Matrix up = Matrix::Dense(storage.data(), out.dtype, out.rows, out.cols);
  MatMul({args.x, args.gate, args.gate_bias, args.groups, out});
  MatMul({args.x, args.up, args.up_bias, args.groups, up});
  SwiGlu({.gate = out, .up = up, .out = out, .limit = args.limit, .form = args.form});
}

}  // namespace lockstep
