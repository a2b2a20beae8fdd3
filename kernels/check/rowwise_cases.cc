#include "absl/strings/str_format.h"
#include "kernels/check/cases.h"

namespace lockstep::check {
namespace {

OpCase LayerNormCase(RowsSpec spec, bool in_place) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const auto vector = [&](uint64_t seed, float center) {
      return rig.Array({0, spec.cols}, [&](int i) {
        return RoundTo(spec.dtype, center + Noise(seed, 0.3f)(0, i));
      });
    };
    // A mean far from 0 shows a variance that was taken in one pass.
    const auto shifted = [noise = Noise(15, 3, spec.flavor)](int row, int col) {
      return noise(row, col) + (row % 2 == 0 ? 20.0f : 0.0f);
    };
    const Matrix x = rig.Input(rows, spec.cols, spec.dtype, shifted);
    const Matrix y = in_place ? x : rig.Output(rows.count, spec.cols, spec.dtype);
    rig.ops().LayerNorm({x, vector(16, 1), vector(17, 0), 1e-6f, y});
    rig.Collect(y);
  };
  return {Describe("LayerNorm", spec) + (in_place ? " in place" : ""), spec.rows, run, {spec.cols}};
}

// Uneven pieces, of which one is empty.
OpCase JoinColumnsCase(RowsSpec spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const int first = spec.cols / 48 * 16, second = spec.cols / 32 * 16;
    JoinColumnsArgs args{.pieces = rig.Output(1, rows.count * spec.cols, spec.dtype).data,
                         .count = 4,
                         .cuts = {0, first, first, second, spec.cols},
                         .out = rig.Output(rows.count, spec.cols, spec.dtype)};
    const Matrix whole = NoisyInput(rig, spec, rows, 21);
    for (int i = 0; i < args.count; ++i) {
      const Matrix piece = args.Piece(args.cuts[i], args.cuts[i + 1]);
      rig.ops().CopyRows(
          {.count = piece.rows, .from = whole.Cols(args.cuts[i], piece.cols), .to = piece});
    }
    rig.ops().JoinColumns(args);
    rig.Collect(args.out);
  };
  return {Describe("JoinColumns", spec), spec.rows, run, {spec.cols}};
}

// A tensor-parallel rank gates only its own columns by the whole row.
OpCase NarrowGateCase(RowsSpec spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = NoisyInput(rig, {spec.rows, 16, spec.dtype, spec.flavor}, rows, 22);
    const auto weight = [&](int i) { return RoundTo(spec.dtype, Noise(23, 0.03f)(0, i)); };
    rig.ops().SigmoidGate(
        {x, NoisyInput(rig, spec, rows, 24, 3), rig.Array({0, spec.cols}, weight), x});
    rig.Collect(x);
  };
  return {Describe("SigmoidGate/narrow", spec), spec.rows, run, {spec.cols}};
}

// Some rows of `up` are zero, as all are in a new adapter.
OpCase MergeLoraCase(RowsSpec spec, int groups, int rank, DType out) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const RowRange all{rows.first, groups * rows.count};
    const auto up = [noise = Noise(19, 0.3f, spec.flavor)](int row, int col) {
      return row % 4 == 1 ? 0.0f : noise(row, col);
    };
    const Matrix weight = NoisyInput(rig, spec, all, 18);
    const Matrix merged = out == spec.dtype ? weight : rig.Output(all.count, spec.cols, out);
    rig.ops().MergeLora({.groups = groups,
                         .weight = weight,
                         .up = rig.Input(all, rank, DType::kF32, up),
                         .down = rig.Input({0, groups * rank}, spec.cols, DType::kF32, Noise(20)),
                         .scale = 0.7f,
                         .out = merged});
    rig.Collect(merged);
  };
  const std::string name = absl::StrFormat("%s in %d groups of rank %d to %s",
                                           Describe("MergeLora", spec), groups, rank, NameOf(out));
  return {name, spec.rows, run, {}, 0, groups == 1};
}

}  // namespace

std::vector<OpCase> RowwiseCases(RowsSpec spec) {
  return {
      ScaleCase(spec, 12, 7),
      AddCase(spec, 0.22f),
      JoinColumnsCase(spec),
      SwiGluCase(spec),
      SwiGluCase(spec, /*limit=*/0.75f),
      SwiGluCase(spec, /*limit=*/7, SwiGluForm::kOai),
      GatedNormCase(spec, spec.cols),
      GatedNormCase(spec, spec.cols % 2 == 0 ? spec.cols / 2 : 1),
      SigmoidGateCase(spec, /*weighted=*/false),
      SigmoidGateCase(spec, /*weighted=*/true),
      NarrowGateCase(spec),
      AddNormCase(spec, /*dense=*/true, /*top_k=*/0, 1, /*high_precision=*/true),
      LayerNormCase(spec, /*in_place=*/false),
      LayerNormCase(spec, /*in_place=*/true),
      MergeLoraCase(spec, /*groups=*/1, /*rank=*/3, spec.dtype),
      // Enough rows and a high enough rank to cross a GPU's tile.
      MergeLoraCase({33, spec.cols < 150 ? spec.cols : 150, spec.dtype, spec.flavor}, /*groups=*/2,
                    /*rank=*/35, spec.dtype == DType::kBf16 ? DType::kF32 : DType::kBf16),
  };
}

OpCase EmbedCase(RowsSpec spec, int vocabulary, bool packed) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Weight shape{
        .dtype = spec.dtype, .rows = vocabulary, .cols = spec.cols, .packed = packed};
    const auto token = [&](int row) { return vocabulary - 1 - row * 7 % vocabulary; };
    const Matrix out = rig.Output(rows.count, spec.cols, spec.dtype);
    rig.ops().Embed({rig.MakeWeight(shape, Noise(1)), rig.Array(rows, token), out});
    rig.Collect(out);
  };
  return {Describe(packed ? "Embed packed" : "Embed", spec), spec.rows, run, {spec.cols}};
}

OpCase GatherCase(RowsSpec spec, DType to) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix out = rig.Output(rows.count, spec.cols, to);
    rig.ops().CopyRows({.count = rows.count,
                        .from = NoisyInput(rig, spec, {0, spec.rows}, 2),
                        .from_rows = rig.Array(rows, [&](int i) { return i * 5 % spec.rows; }),
                        .to = out});
    rig.Collect(out);
  };
  // Logits are upcast by this op, so it takes any width.
  return {Describe("CopyRows gather", spec) + " to " + NameOf(to), spec.rows, run};
}

OpCase ScatterCase(RowsSpec spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix out = rig.Output(2 * spec.rows, spec.cols, spec.dtype);
    const auto target = [&](int i) { return 2 * (spec.rows - 1 - i); };
    rig.ops().CopyRows({.count = rows.count,
                        .from = NoisyInput(rig, spec, rows, 3),
                        .to = out,
                        .to_rows = rig.Array(rows, target)});
    rig.Collect(out);
  };
  return {Describe("CopyRows scatter", spec), spec.rows, run, {spec.cols}, 0, false};
}

OpCase SkippingCopyCase(RowsSpec spec, DType to) {
  const auto run = [=](Rig& rig, RowRange rows) {
    // A row lies before the first, where a write to row -1 would land.
    const Matrix out = rig.Input({0, spec.rows + 1}, spec.cols, to, Noise(13));
    const auto source = [](int i) { return i % 5 == 3 ? kNoRow : i; };
    const auto target = [&](int i) { return i % 3 == 0 ? kNoRow : spec.rows - 1 - i; };
    const Matrix from = NoisyInput(rig, spec, {0, spec.rows}, 14);
    rig.ops().CopyRows({rows.count, from, rig.Array(rows, source), out.Rows(1, spec.rows),
                        rig.Array(rows, target)});
    rig.Collect(out);
    rig.ops().CopyRows(
        {rows.count, from, nullptr, out.Rows(1, spec.rows), rig.Array(rows, target)});
    rig.Collect(out);
  };
  return {Describe("CopyRows skipping", spec) + " to " + NameOf(to),
          spec.rows,
          run,
          {spec.cols},
          0,
          false};
}

OpCase FillWeightCase(RowsSpec spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Weight shape{.dtype = spec.dtype, .rows = spec.rows, .cols = spec.cols, .packed = true};
    const Weight weight = rig.MakeWeight(shape, Noise(1));
    const Matrix out = rig.Output(rows.count, spec.cols, spec.dtype);
    rig.backend().packer().FillWeight(weight, 0, 1, spec.rows - 2,
                                      {.seed = 5, .center = 1, .reach = 2});
    rig.ops().Embed({weight, rig.Array(rows, [](int row) { return row; }), out});
    rig.Collect(out);
  };
  return {Describe("FillWeight", spec), spec.rows, run, {spec.cols}};
}

OpCase ScaleCase(RowsSpec spec, float multiplier, float divisor) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = NoisyInput(rig, spec, rows, 4);
    rig.ops().Scale({x, multiplier, divisor});
    rig.Collect(x);
  };
  return {Describe("Scale", spec), spec.rows, run};
}

OpCase AddCase(RowsSpec spec, float multiplier) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = NoisyInput(rig, spec, rows, 5);
    rig.ops().Add({x, NoisyInput(rig, spec, rows, 6), multiplier});
    rig.Collect(x);
  };
  return {Describe("Add", spec), spec.rows, run, {spec.cols}};
}

OpCase SwiGluCase(RowsSpec spec, float limit, SwiGluForm form) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix out = rig.Output(rows.count, spec.cols, spec.dtype);
    const Matrix up = NoisyInput(rig, spec, rows, 8, limit < kInfinity ? limit : 1);
    rig.ops().SwiGlu({NoisyInput(rig, spec, rows, 7, 4), up, out, limit, form});
    rig.Collect(out);
  };
  const char* op = form == SwiGluForm::kOai ? "SwiGlu of gpt-oss" : "SwiGlu";
  return {absl::StrFormat("%s up to %g", Describe(op, spec), limit), spec.rows, run, {spec.cols}};
}

OpCase GatedNormCase(RowsSpec spec, int width) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = NoisyInput(rig, spec, rows, 90, 3);
    const Matrix y = width < spec.cols ? x : rig.Output(rows.count, spec.cols, spec.dtype);
    const float* weight = rig.Array({0, width}, [](int i) { return 1 + Noise(91, 0.3f)(0, i); });
    rig.ops().GatedNorm({x, NoisyInput(rig, spec, rows, 92, 4), weight, width, 1e-6f, y});
    rig.Collect(y);
  };
  const std::string name = absl::StrFormat("%s width %d", Describe("GatedNorm", spec), width);
  return {name, spec.rows, run, {spec.cols, width}};
}

OpCase SigmoidGateCase(RowsSpec spec, bool weighted) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = NoisyInput(rig, spec, rows, 93);
    const Matrix y = spec.cols % 32 == 0 ? x : rig.Output(rows.count, spec.cols, spec.dtype);
    const auto weight = [&](int i) { return RoundTo(spec.dtype, Noise(94, 0.03f)(0, i)); };
    rig.ops().SigmoidGate({x, NoisyInput(rig, spec, rows, 95, 3),
                           weighted ? rig.Array({0, spec.cols}, weight) : nullptr, y});
    rig.Collect(y);
  };
  return {Describe("SigmoidGate", spec) + (weighted ? " by row" : ""), spec.rows, run, {spec.cols}};
}

OpCase RmsNormCase(RowsSpec spec, int width, bool high_precision, DType out, bool weighted) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Matrix x = NoisyInput(rig, spec, rows, 9, 3);
    const Matrix y = out == spec.dtype ? x : rig.Output(rows.count, spec.cols, out);
    const auto weight = [&](int i) { return RoundTo(spec.dtype, 1 + Noise(10, 0.3f)(0, i)); };
    rig.ops().RmsNorm(
        {x, weighted ? rig.Array({0, width}, weight) : nullptr, width, 1e-5f, high_precision, y});
    rig.Collect(y);
  };
  const std::string name = absl::StrFormat("%s width %d%s%s to %s", Describe("RmsNorm", spec),
                                           width, high_precision ? " high precision" : "",
                                           weighted ? "" : " without a weight", NameOf(out));
  return {name, spec.rows, run, {spec.cols, width}};
}

OpCase RopeCase(RowsSpec spec, int head_dim, int rotary_dim, bool fp32, DType out, RopeForm form) {
  const auto run = [=](Rig& rig, RowRange rows) {
    constexpr int kPositions = 11;
    const Matrix x = NoisyInput(rig, spec, rows, 11);
    const Matrix y = out == spec.dtype ? x : rig.Output(rows.count, spec.cols, out);
    const Values table = Noise(12, 0.4f);
    rig.ops().Rope(
        {.x = x,
         .head_dim = head_dim,
         .rotary_dim = rotary_dim,
         .positions = rig.Array(rows, [](int row) { return row * 3 % kPositions; }),
         .table = rig.Array({0, kPositions * rotary_dim}, [&](int i) { return table(0, i); }),
         .fp32 = fp32,
         .out = y,
         .form = form});
    rig.Collect(y);
  };
  const std::string name =
      absl::StrFormat("%s rotating %d of %d from %d%s%s%s%s to %s", Describe("Rope", spec),
                      rotary_dim, head_dim, form.first, form.interleaved ? " interleaved" : "",
                      form.downcast_table ? " downcast table" : "", form.inverse ? " inverse" : "",
                      fp32 ? " in fp32" : "", NameOf(out));
  return {name, spec.rows, run, {spec.cols, head_dim}};
}

}  // namespace lockstep::check
