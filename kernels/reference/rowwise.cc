// Ops that map a row to a row.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {

void ReferenceOps::Embed(const EmbedArgs& args) {
  CopyRows({.count = args.out.rows,
            .from = args.table.Group(0),
            .from_rows = args.token_ids,
            .to = args.out});
}

void ReferenceOps::CopyRows(const CopyRowsArgs& args) {
  for (int i = 0; i < args.count; ++i) {
    const int from = args.from_rows != nullptr ? args.from_rows[i] : i;
    const int to = args.to_rows != nullptr ? args.to_rows[i] : i;
    if (from == kNoRow || to == kNoRow) continue;
    for (int col = 0; col < args.to.cols; ++col) args.to.Set(to, col, args.from.Get(from, col));
  }
}

void ReferenceOps::Scale(const ScaleArgs& args) {
  for (int row = 0; row < args.x.rows; ++row) {
    for (int col = 0; col < args.x.cols; ++col) {
      args.x.Set(row, col, args.x.Get(row, col) * args.multiplier / args.divisor);
    }
  }
}

void ReferenceOps::Add(const AddArgs& args) {
  for (int row = 0; row < args.x.rows; ++row) {
    for (int col = 0; col < args.x.cols; ++col) {
      const float delta = RoundTo(args.x.dtype, args.delta.Get(row, col) * args.multiplier);
      args.x.Set(row, col, args.x.Get(row, col) + delta);
    }
  }
}

void ReferenceOps::RmsNorm(const RmsNormArgs& args) {
  const DType inner = args.high_precision ? DType::kF32 : args.x.dtype;
  for (int row = 0; row < args.x.rows; ++row) {
    for (int first = 0; first < args.x.cols; first += args.width) {
      const std::vector<float> x = reference::RowOf(args.x.Cols(first, args.width), row);
      const float inverse = reference::InverseRms(x, args.epsilon);
      for (int i = 0; i < args.width; ++i) {
        args.out.Set(row, first + i,
                     args.weight != nullptr ? args.weight[i] * RoundTo(inner, x[i] * inverse)
                                            : x[i] * RoundTo(inner, inverse));
      }
    }
  }
}

void ReferenceOps::GatedNorm(const GatedNormArgs& args) {
  RmsNorm({args.x, args.weight, args.width, args.epsilon, /*high_precision=*/false, args.out});
  for (int row = 0; row < args.x.rows; ++row) {
    for (int col = 0; col < args.x.cols; ++col) {
      args.out.Set(row, col, args.out.Get(row, col) * Silu(args.gate.Get(row, col)));
    }
  }
}

void ReferenceOps::SigmoidGate(const SigmoidGateArgs& args) {
  const DType dtype = args.out.dtype;
  for (int row = 0; row < args.x.rows; ++row) {
    std::vector<float> gate = reference::RowOf(args.gate, row);
    if (args.weight != nullptr) {
      const auto add = [&](int i, float sum) { return fmaf(gate[i], args.weight[i], sum); };
      gate.assign(args.x.cols, RoundTo(dtype, reference::WarpSum(args.gate.cols, add)));
    }
    for (int col = 0; col < args.x.cols; ++col) {
      args.out.Set(row, col, args.x.Get(row, col) * RoundTo(dtype, Sigmoid(gate[col])));
    }
  }
}

void ReferenceOps::LayerNorm(const LayerNormArgs& args) {
  const int width = args.x.cols;
  for (int row = 0; row < args.x.rows; ++row) {
    std::vector<float> x = reference::RowOf(args.x, row);
    const float total = reference::WarpSum(width, [&](int i, float sum) { return sum + x[i]; });
    for (float& value : x) value -= total / static_cast<float>(width);
    const float inverse = reference::InverseRms(x, args.epsilon);
    for (int i = 0; i < width; ++i) {
      args.out.Set(row, i, fmaf(x[i] * inverse, args.weight[i], args.bias[i]));
    }
  }
}

void ReferenceOps::MergeLora(const MergeLoraArgs& args) {
  const int rank = args.up.cols;
  for (int row = 0; row < args.out.rows; ++row) {
    const int group = row / (args.out.rows / args.groups);
    for (int col = 0; col < args.out.cols; ++col) {
      float sum = 0;
      for (int k = 0; k < rank; ++k) {
        sum = fmaf(args.up.Get(row, k), args.down.Get(group * rank + k, col), sum);
      }
      const float weight = args.weight.Get(row, col);
      args.out.Set(row, col, sum == 0 ? weight : fmaf(args.scale, sum, weight));
    }
  }
}

void ReferenceOps::Rope(const RopeArgs& args) {
  const RopeForm& form = args.form;
  const DType inner = args.fp32 ? DType::kF32 : args.out.dtype;
  const DType table = form.downcast_table ? args.out.dtype : inner;
  const auto times = [&](float x, float factor) {
    return RoundTo(inner, x * RoundTo(table, factor));
  };
  const int half = args.rotary_dim / 2;
  for (int row = 0; row < args.x.rows; ++row) {
    const float* angles = args.table + int64_t{args.positions[row]} * args.rotary_dim;
    for (int head = 0; head < args.x.cols; head += args.head_dim) {
      const std::vector<float> x = reference::RowOf(args.x.Cols(head, args.head_dim), row);
      for (int i = 0; i < args.head_dim; ++i) args.out.Set(row, head + i, x[i]);
      for (int i = 0; i < half; ++i) {
        const float cos = angles[i];
        const float sin = form.inverse ? -angles[half + i] : angles[half + i];
        const int a = form.first + (form.interleaved ? 2 * i : i);
        const int b = a + (form.interleaved ? 1 : half);
        args.out.Set(row, head + a, times(x[a], cos) - times(x[b], sin));
        args.out.Set(row, head + b, times(x[b], cos) + times(x[a], sin));
      }
    }
  }
}

}  // namespace lockstep
