#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/check/cases.h"
#include "kernels/check/exact.h"

namespace lockstep::check {
namespace {

// One x against one or two weights, which `seed` tells apart.
class Gemm {
 public:
  explicit Gemm(const GemmSpec& spec) : spec_(spec), offsets_{0} {
    std::partial_sum(spec.group_rows.begin(), spec.group_rows.end(), std::back_inserter(offsets_));
  }

  int rows() const { return offsets_.back(); }

  std::string Name(const char* op) const {
    std::string name = absl::StrFormat("%s %s {%s}x%dx%d%s%s%s", op, NameOf(spec_.dtype),
                                       absl::StrJoin(spec_.group_rows, ","), spec_.outputs,
                                       spec_.inputs, spec_.packed ? " packed" : "",
                                       spec_.bias ? " bias" : "", spec_.gather ? " gathered" : "");
    if (spec_.group_biases) name += " with a bias for each group";
    if (const Quantization& blocks = spec_.quantization; blocks.enabled()) {
      constexpr const char* kScales[] = {"power-of-two", "arbitrary", "extreme"};
      absl::StrAppendFormat(&name, " %s in %dx%d blocks with %s scales%s",
                            blocks.encoding == Encoding::kE4m3 ? "E4M3" : "E2M1", blocks.block_rows,
                            blocks.block_cols, kScales[static_cast<int>(spec_.scales)],
                            spec_.rewrite ? " rewritten" : "");
    }
    return name;
  }

  Matrix X(Rig& rig, RowRange range) const {
    return rig.Input(spec_.gather ? RowRange{0, rows()} : range, spec_.inputs, spec_.dtype, x_);
  }

  Weight W(Rig& rig, uint64_t seed) const {
    Weight shape = Shape();
    if (shape.quantization.enabled() && !spec_.dequantize) {
      return QuantizedNoise(shape, spec_.scales, seed).Make(rig, spec_.rewrite);
    }
    shape.quantization = {};
    return rig.MakeWeight(shape, WeightValues(seed));
  }

  const float* Bias(Rig& rig, uint64_t seed) const {
    if (!spec_.bias) return nullptr;
    return rig.Array({0, spec_.outputs + (Shape().groups - 1) * bias_stride()},
                     [&](int col) { return BiasValue(seed, col); });
  }

  RowGroups Groups(Rig& rig, RowRange range) const {
    const auto offset = [&](int g) {
      return std::clamp(offsets_[g] - range.first, 0, range.count);
    };
    RowGroups groups{.bias_stride = bias_stride()};
    if (offsets_.size() > 2) {
      groups.offsets = rig.Array({0, static_cast<int>(offsets_.size())}, offset);
    }
    if (spec_.gather) groups.sources = rig.Array(range, [&](int row) { return Source(row); });
    return groups;
  }

  std::vector<Bounded> Exact(uint64_t seed, DType out) const {
    const Values weight = WeightValues(seed);
    std::vector<Bounded> results(static_cast<size_t>(rows()) * spec_.outputs);
    std::vector<Vector> x(rows());
    for (int row = 0; row < rows(); ++row) {
      x[row] = Rounded(spec_.dtype, x_, Source(row), 0, spec_.inputs);
    }
    for (int group = 0; group + 1 < std::ssize(offsets_); ++group) {
      for (int col = 0; col < spec_.outputs; ++col) {
        const Vector w = Rounded(spec_.dtype, weight, group * spec_.outputs + col, 0, spec_.inputs);
        const double bias = spec_.bias ? BiasValue(seed, group * bias_stride() + col) : 0;
        for (int row = offsets_[group]; row < offsets_[group + 1]; ++row) {
          results[row * spec_.outputs + col] = Stored(ExactDot(x[row], w, bias), out);
        }
      }
    }
    return results;
  }

 private:
  Weight Shape() const {
    return {.dtype = spec_.dtype,
            .groups = static_cast<int>(spec_.group_rows.size()),
            .rows = spec_.outputs,
            .cols = spec_.inputs,
            .packed = spec_.packed,
            .quantization = spec_.quantization};
  }
  int bias_stride() const { return spec_.group_biases ? spec_.outputs : 0; }
  int Source(int row) const {
    return spec_.gather ? static_cast<int>(Hash(1, row, 0) % rows()) : row;
  }
  Values WeightValues(uint64_t seed) const {
    if (spec_.quantization.enabled()) return QuantizedNoise(Shape(), spec_.scales, seed);
    return Noise(seed, 2 / std::sqrt(static_cast<float>(spec_.inputs)));
  }
  float BiasValue(uint64_t seed, int col) const {
    return RoundTo(spec_.dtype, Noise(~seed)(0, col));
  }

  GemmSpec spec_;
  std::vector<int> offsets_;
  // The greatest weights need small inputs, or their sums would all overflow.
  Values x_ = Noise(20, spec_.scales == Scales::kExtreme ? 0x1p-6f : 1);
};

constexpr uint64_t kFirst = 21;
constexpr uint64_t kSecond = 22;

// The fp64 bounds know nothing of overflow and underflow.
OpCase WithoutVoidBound(const GemmSpec& spec, OpCase op) {
  if (spec.scales == Scales::kExtreme) op.exact = nullptr;
  return op;
}

}  // namespace

OpCase MatMulCase(const GemmSpec& spec, DType out) {
  const Gemm gemm(spec);
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix y = rig.Output(rows.count, spec.outputs, out);
    rig.ops().MatMul({gemm.X(rig, rows), gemm.W(rig, kFirst), gemm.Bias(rig, kFirst),
                      gemm.Groups(rig, rows), y});
    rig.Collect(y);
  };
  return WithoutVoidBound(spec, {.name = gemm.Name("MatMul") + " to " + NameOf(out),
                                 .rows = gemm.rows(),
                                 .run = run,
                                 .widths = {spec.inputs},
                                 .exact = [=] { return gemm.Exact(kFirst, out); }});
}

OpCase GatedMatMulCase(const GemmSpec& spec) {
  const Gemm gemm(spec);
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix y = rig.Output(rows.count, spec.outputs, spec.dtype);
    rig.ops().GatedMatMul({gemm.X(rig, rows), gemm.W(rig, kFirst), gemm.W(rig, kSecond),
                           gemm.Bias(rig, kFirst), gemm.Bias(rig, kSecond), gemm.Groups(rig, rows),
                           y, spec.limit, spec.form});
    rig.Collect(y);
  };
  const auto exact = [=] {
    std::vector<Bounded> results = gemm.Exact(kFirst, spec.dtype);
    const std::vector<Bounded> ups = gemm.Exact(kSecond, spec.dtype);
    const double limit = spec.limit;
    const bool oai = spec.form == SwiGluForm::kOai;
    const double alpha = oai ? kOaiAlpha : 1, roundoff = UnitRoundoff(spec.dtype);
    const double rounding = (oai ? 4 : 2) * roundoff + 0x1p-21;
    for (size_t i = 0; i < results.size(); ++i) {
      const double gate = std::min(results[i].value, limit);
      const double gate_bound = results[i].bound + (oai ? std::abs(gate) * roundoff : 0);
      const double up = std::clamp(ups[i].value, -limit, limit) + (oai ? 1 : 0);
      const double silu = gate / (1 + std::exp(-alpha * gate));
      // The slope of silu stays below 1.1.
      const double farthest =
          (std::abs(silu) + 1.1 * gate_bound) * (std::abs(up) + ups[i].bound) * (1 + rounding);
      results[i] = {silu * up, farthest - std::abs(silu * up)};
    }
    return results;
  };
  return WithoutVoidBound(
      spec, {.name = absl::StrFormat("%s up to %g", gemm.Name("GatedMatMul"), spec.limit),
             .rows = gemm.rows(),
             .run = run,
             .widths = {spec.inputs, spec.outputs},
             .exact = exact});
}

OpCase BlockMatMulCase(const BlockSpec& spec) {
  // The last run ends its row.
  const int x_cols = (spec.groups - 1) * spec.x_step + spec.inputs;
  const int out_cols = (spec.groups - 1) * spec.out_step + spec.outputs;
  const Values x = [=, noise = Noise(23)](int row, int col) {
    return col % spec.x_step < spec.inputs ? noise(row, col) : NAN;
  };
  const Values weight = Noise(24, 2 / std::sqrt(static_cast<float>(spec.inputs)));
  const Values before = Noise(25);
  const auto run = [=](Rig& rig, RowRange rows) {
    const Weight shape{.dtype = spec.dtype,
                       .groups = spec.groups,
                       .rows = spec.outputs,
                       .cols = spec.inputs,
                       .packed = spec.packed};
    const Matrix out = rig.Input(rows, out_cols, spec.dtype, before);
    rig.ops().BlockMatMul({rig.Input(rows, x_cols, spec.dtype, x), spec.x_step,
                           rig.MakeWeight(shape, weight), out, spec.out_step});
    rig.Collect(out);
  };
  const auto element = [=](int row, int col) -> Bounded {
    const int group = col / spec.out_step, output = col % spec.out_step;
    if (output >= spec.outputs) return {RoundTo(spec.dtype, before(row, col)), 0};
    return Stored(
        ExactDot(Rounded(spec.dtype, x, row, group * spec.x_step, spec.inputs),
                 Rounded(spec.dtype, weight, group * spec.outputs + output, 0, spec.inputs)),
        spec.dtype);
  };
  const auto exact = [=] {
    std::vector<Bounded> results(static_cast<size_t>(spec.rows) * out_cols);
    for (int i = 0; i < std::ssize(results); ++i) results[i] = element(i / out_cols, i % out_cols);
    return results;
  };
  return {
      .name = absl::StrFormat("BlockMatMul %s %d rows, %d blocks of %dx%d%s, steps of %d and %d",
                              NameOf(spec.dtype), spec.rows, spec.groups, spec.outputs, spec.inputs,
                              spec.packed ? " packed" : "", spec.out_step, spec.x_step),
      .rows = spec.rows,
      .run = run,
      .widths = {spec.inputs, spec.x_step, spec.outputs, spec.out_step},
      .exact = exact};
}

}  // namespace lockstep::check
