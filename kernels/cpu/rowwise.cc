// Ops that map a row to a row.
//
// Order: a norm's squares and a gate's dot product are warp sums of fused multiply-adds, and
// LayerNorm's mean is a warp sum.
// Rounding: at each RoundTo and each Set, as kernels/ops.h states.
// May vary: the vector width, and which thread takes a row.

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

template <typename Body>
void ForEachRow(Context& context, int rows, int cols, const Body& body) {
  context.pool.Run(LoopOver(rows, cols), [&](int begin, int end, int) {
    for (int row = begin; row < end; ++row) body(row);
  });
}

void Normalize(const RmsNormArgs& args, Row x, Row out) {
  const Vec inverse =
      Splat(InverseRms(args.width, args.epsilon, [=](int i, int n) { return x.Get(i, n); }));
  const DType inner = args.high_precision ? DType::kF32 : args.x.dtype;
  if (args.weight == nullptr) {
    const Vec factor = RoundTo(inner, inverse);
    ForEachVector(args.width, [=](int i, int n) { out.Set(i, n, x.Get(i, n) * factor); });
    return;
  }
  const Row weight(args.weight);
  ForEachVector(args.width, [=](int i, int n) {
    out.Set(i, n, weight.Get(i, n) * RoundTo(inner, x.Get(i, n) * inverse));
  });
}

// What the heads of a row share, already rounded. Interleaved pairs have an entry for each channel,
// with the first one's sine negated, and the other form has one for each pair.
struct Angles {
  float* cos;
  float* sin;
};

void LoadAngles(const RopeArgs& args, int row, const Angles& angles) {
  const RopeForm& form = args.form;
  const DType dtype = args.fp32 && !form.downcast_table ? DType::kF32 : args.out.dtype;
  const int half = args.rotary_dim / 2;
  const Row table(args.table + int64_t{args.positions[row]} * args.rotary_dim);
  ForEachVector(half, [&](int i, int n) {
    const Vec sin = RoundTo(dtype, table.Get(half + i, n));
    Store(RoundTo(dtype, table.Get(i, n)), angles.cos + i);
    Store(form.inverse ? Neg(sin) : sin, angles.sin + i);
  });
  if (!form.interleaved) return;
  for (int i = half - 1; i >= 0; --i) {
    const float sin = angles.sin[i];
    angles.cos[2 * i] = angles.cos[2 * i + 1] = angles.cos[i];
    angles.sin[2 * i] = -sin;
    angles.sin[2 * i + 1] = sin;
  }
}

void Rotate(const RopeArgs& args, const Angles& angles, Row x, Row out) {
  const DType inner = args.fp32 ? DType::kF32 : args.out.dtype;
  if (args.form.interleaved) {
    ForEachVector(args.rotary_dim, [=](int i, int n) {
      const Vec own = x.Get(i, n);
      out.Set(i, n,
              RoundTo(inner, own * Row(angles.cos).Get(i, n)) +
                  RoundTo(inner, SwapPairs(own) * Row(angles.sin).Get(i, n)));
    });
    return;
  }
  const int half = args.rotary_dim / 2;
  ForEachVector(half, [=](int i, int n) {
    const Vec cos = Load(angles.cos + i);
    const Vec sin = Load(angles.sin + i);
    const Vec low = x.Get(i, n);
    const Vec high = x.Get(half + i, n);
    out.Set(i, n, RoundTo(inner, low * cos) - RoundTo(inner, high * sin));
    out.Set(half + i, n, RoundTo(inner, high * cos) + RoundTo(inner, low * sin));
  });
}

void RotateRow(const RopeArgs& args, int row, const Angles& angles) {
  LoadAngles(args, row, angles);
  for (int head = 0; head < args.x.cols; head += args.head_dim) {
    const int first = head + args.form.first;
    const int rest = first + args.rotary_dim;
    Rotate(args, angles, Row(args.x, row, first), Row(args.out, row, first));
    if (args.out.data == args.x.data) continue;
    Convert(Row(args.x, row, head), Row(args.out, row, head), args.form.first);
    Convert(Row(args.x, row, rest), Row(args.out, row, rest), head + args.head_dim - rest);
  }
}

}  // namespace

void CopyRows(Context& context, const CopyRowsArgs& args) {
  ForEachRow(context, args.count, args.to.cols, [&](int i) {
    const int from = args.from_rows != nullptr ? args.from_rows[i] : i;
    const int to = args.to_rows != nullptr ? args.to_rows[i] : i;
    if (from == kNoRow || to == kNoRow) return;
    Convert(Row(args.from, from), Row(args.to, to), args.to.cols);
  });
}

void Scale(Context& context, const ScaleArgs& args) {
  ForEachRow(context, args.x.rows, args.x.cols, [&](int row) {
    const Row x(args.x, row);
    const Vec multiplier = Splat(args.multiplier);
    const Vec divisor = Splat(args.divisor);
    ForEachVector(args.x.cols,
                  [&](int i, int n) { x.Set(i, n, x.Get(i, n) * multiplier / divisor); });
  });
}

void Add(Context& context, const AddArgs& args) {
  ForEachRow(context, args.x.rows, args.x.cols, [&](int row) {
    const Row x(args.x, row);
    const Row delta(args.delta, row);
    const DType dtype = args.x.dtype;
    const Vec multiplier = Splat(args.multiplier);
    ForEachVector(args.x.cols, [&](int i, int n) {
      x.Set(i, n, x.Get(i, n) + RoundTo(dtype, delta.Get(i, n) * multiplier));
    });
  });
}

void RmsNorm(Context& context, const RmsNormArgs& args) {
  ForEachRow(context, args.x.rows, args.x.cols, [&](int row) {
    for (int first = 0; first < args.x.cols; first += args.width) {
      Normalize(args, Row(args.x, row, first), Row(args.out, row, first));
    }
  });
}

void GatedNorm(Context& context, const GatedNormArgs& args) {
  const DType dtype = args.out.dtype;
  const Row weight(args.weight);
  ForEachRow(context, args.x.rows, 4 * args.x.cols, [&](int row) {
    for (int first = 0; first < args.x.cols; first += args.width) {
      const Row x(args.x, row, first);
      const Row gate(args.gate, row, first);
      const Row out(args.out, row, first);
      const Vec inverse =
          Splat(InverseRms(args.width, args.epsilon, [=](int i, int n) { return x.Get(i, n); }));
      ForEachVector(args.width, [=](int i, int n) {
        const Vec normed = RoundTo(dtype, weight.Get(i, n) * RoundTo(dtype, x.Get(i, n) * inverse));
        out.Set(i, n, normed * Silu(gate.Get(i, n)));
      });
    }
  });
}

void SigmoidGate(Context& context, const SigmoidGateArgs& args) {
  const DType dtype = args.out.dtype;
  const int cols = args.x.cols;
  ForEachRow(context, args.x.rows, 2 * cols, [&](int row) {
    const Row x(args.x, row);
    const Row gate(args.gate, row);
    const Row out(args.out, row);
    if (args.weight == nullptr) {
      ForEachVector(cols, [=](int i, int n) {
        out.Set(i, n, x.Get(i, n) * RoundTo(dtype, Sigmoid(gate.Get(i, n))));
      });
      return;
    }
    const Vec logit = RoundTo(dtype, Splat(WarpDot(gate, Row(args.weight), args.gate.cols)));
    const Vec factor = RoundTo(dtype, Sigmoid(logit));
    ForEachVector(cols, [=](int i, int n) { out.Set(i, n, x.Get(i, n) * factor); });
  });
}

void LayerNorm(Context& context, const LayerNormArgs& args) {
  const int width = args.x.cols;
  ForEachRow(context, args.x.rows, width, [&](int row) {
    const Row x(args.x, row);
    const Row out(args.out, row);
    const float total = WarpSum(width, [=](int i, int n, Vec sums) { return sums + x.Get(i, n); });
    const Vec mean = Splat(total / static_cast<float>(width));
    const auto centered = [=](int i, int n) { return FillBeyond(n, x.Get(i, n) - mean, 0); };
    const Vec inverse = Splat(InverseRms(width, args.epsilon, centered));
    ForEachVector(width, [&](int i, int n) {
      out.Set(
          i, n,
          MulAdd(centered(i, n) * inverse, Row(args.weight).Get(i, n), Row(args.bias).Get(i, n)));
    });
  });
}

void Rope(Context& context, const RopeArgs& args) {
  const auto layout = [&](Arena& arena) {
    const int count = RoundUp(args.rotary_dim, kLanes);
    return Angles{arena.Take<float>(count), arena.Take<float>(count)};
  };
  context.per_thread.Reserve(layout);
  context.pool.Run(LoopOver(args.x.rows, args.x.cols), [&](int begin, int end, int thread) {
    const Angles angles = context.per_thread.Get(layout, thread);
    for (int row = begin; row < end; ++row) RotateRow(args, row, angles);
  });
}

void SwiGlu(Context& context, const SwiGluArgs& args) {
  ForEachRow(context, args.out.rows, args.out.cols, [&](int row) {
    const Row gate(args.gate, row);
    const Row up(args.up, row);
    const Row out(args.out, row);
    const DType dtype = args.out.dtype;
    const float limit = args.limit;
    const SwiGluForm form = args.form;
    ForEachVector(args.out.cols, [=](int i, int n) {
      out.Set(i, n, SwiGluOf(gate.Get(i, n), up.Get(i, n), limit, form, dtype));
    });
  });
}

LS_END_TARGET
