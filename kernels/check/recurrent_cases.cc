#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/check/cases.h"

namespace lockstep::check {
namespace {

using Start = RecurrentLayout::Start;

// The batch of a layout, or an empty one. Rows of the states are numbered as they are needed.
class StateRows {
 public:
  StateRows(const RecurrentLayout& layout, bool empty) : keeps_states_(layout.keeps_states) {
    for (const auto& [tokens, start] : empty ? decltype(layout.sequences)() : layout.sequences) {
      RecurrentSequence sequence{static_cast<int32_t>(stores_.size()), tokens};
      if (start == Start::kStored || start == Start::kInPlace) sequence.start = NewRow(true);
      if (start == Start::kPrevious) {
        const RecurrentSequence& previous = sequences_.back();
        sequence.start = *std::find_if(stores_.begin() + previous.first_token, stores_.end(),
                                       [](int32_t row) { return row != kNoRow; });
        sequence.wave = previous.wave + 1;
      }
      int32_t reused = start == Start::kInPlace ? sequence.start : kNoRow;
      for (int done = 1; done <= tokens; ++done) {
        const bool stores =
            start != Start::kPadding && (done == tokens || done % layout.every == 0);
        const int32_t row = stores ? std::exchange(reused, kNoRow) : kNoRow;
        stores_.push_back(stores && row == kNoRow ? NewRow(false) : row);
      }
      sequences_.push_back(sequence);
    }
  }

  RecurrentBatch Batch(Rig& rig) const {
    RecurrentBatch batch{rig.Array(sequences_), static_cast<int>(sequences_.size()),
                         keeps_states_ ? rig.Array(stores_) : nullptr};
    for (const RecurrentSequence& sequence : sequences_) {
      batch.waves = std::max(batch.waves, sequence.wave + 1);
      batch.max_tokens = std::max(batch.max_tokens, sequence.tokens);
    }
    return batch;
  }

  // Rows that no sequence starts from hold NaN.
  Matrix States(Rig& rig, int width, DType dtype) const {
    if (!keeps_states_) return {};
    const Values noise = Noise(80, 0.3f);
    return rig.Input({0, static_cast<int>(filled_.size())}, width, dtype,
                     [&](int row, int col) { return filled_[row] ? noise(row, col) : NAN; });
  }

 private:
  int32_t NewRow(bool filled) {
    filled_.push_back(filled);
    return static_cast<int32_t>(filled_.size()) - 1;
  }

  const bool keeps_states_;
  std::vector<RecurrentSequence> sequences_;
  std::vector<int32_t> stores_;
  std::vector<bool> filled_;
};

}  // namespace

int RecurrentLayout::rows() const {
  int rows = 0;
  for (const Sequence& sequence : sequences) rows += sequence.tokens;
  return rows;
}

std::string RecurrentLayout::Name() const {
  constexpr const char* kStarts[] = {"new", "stored", "in place", "forked", "padding"};
  std::string name = keeps_states ? absl::StrFormat("storing every %d", every) : "without states";
  for (const auto& [tokens, start] : sequences) {
    absl::StrAppendFormat(&name, ", %d %s", tokens, kStarts[static_cast<int>(start)]);
  }
  return name;
}

OpCase CausalConvCase(const RecurrentLayout& layout, int channels, int taps, DType dtype,
                      Flavor flavor) {
  const RowsSpec spec{layout.rows(), channels, dtype, flavor};
  const auto run = [=](Rig& rig, RowRange rows) {
    const StateRows state_rows(layout, rows.count == 0);
    const auto weight = [&](int i) { return RoundTo(dtype, Noise(81, 0.5f)(0, i)); };
    const CausalConvArgs args{.x = NoisyInput(rig, spec, rows, 82, 2),
                              .weight = rig.Array({0, channels * taps}, weight),
                              .taps = taps,
                              .batch = state_rows.Batch(rig),
                              .states = state_rows.States(rig, (taps - 1) * channels, dtype),
                              .out = rig.Output(rows.count, channels, dtype)};
    rig.ops().CausalConv(args);
    rig.Collect(args.out);
    if (layout.keeps_states) rig.Collect(args.states);
  };
  return {
      .name = absl::StrFormat("%s, %d taps, %s", Describe("CausalConv", spec), taps, layout.Name()),
      .rows = spec.rows,
      .run = run,
      .widths = {channels},
      .rows_are_independent = false};
}

OpCase DeltaRuleCase(const DeltaRuleSpec& spec) {
  const RowsSpec values{spec.layout.rows(), spec.value_heads * spec.value_dim, spec.dtype,
                        spec.flavor};
  const auto run = [=](Rig& rig, RowRange rows) {
    const StateRows state_rows(spec.layout, rows.count == 0);
    const int heads = spec.value_heads;
    const auto input = [&](int cols, uint64_t seed, float scale) {
      return NoisyInput(rig, {values.rows, cols, spec.dtype, spec.flavor}, rows, seed, scale);
    };
    const auto by_head = [&](uint64_t seed, float center) {
      return rig.Array({0, heads}, [&](int head) { return center + Noise(seed)(0, head); });
    };
    const Matrix gates = input(2 * heads, 83, 2);
    const DeltaRuleArgs args{
        .q = input(spec.key_heads * spec.key_dim, 84, 1),
        .k = input(spec.key_heads * spec.key_dim, 85, 1),
        .v = input(values.cols, 86, 1),
        .b = gates.Cols(0, heads),
        .a = gates.Cols(heads, heads),
        .a_log = by_head(87, -2),
        .dt_bias = by_head(88, 0),
        .key_dim = spec.key_dim,
        .batch = state_rows.Batch(rig),
        .states = state_rows.States(rig, values.cols * spec.key_dim, DType::kF32),
        .out = rig.Output(rows.count, values.cols, spec.dtype)};
    rig.ops().DeltaRule(args);
    rig.Collect(args.out);
    if (spec.layout.keeps_states) rig.Collect(args.states);
  };
  return {.name = absl::StrFormat("%s, %d/%d heads of %dx%d, %s", Describe("DeltaRule", values),
                                  spec.value_heads, spec.key_heads, spec.key_dim, spec.value_dim,
                                  spec.layout.Name()),
          .rows = values.rows,
          .run = run,
          .widths = {spec.key_dim, spec.value_dim},
          .rows_are_independent = false,
          .state_dim = spec.key_dim};
}

}  // namespace lockstep::check
