#include <numeric>

#include "absl/strings/str_format.h"
#include "kernels/check/cases.h"

namespace lockstep::check {
namespace {

// Distinct experts below `used` for each token, in no order.
std::vector<int32_t> Choices(RowRange tokens, int top_k, int used) {
  std::vector<int32_t> ids;
  for (int token = tokens.first; token < tokens.first + tokens.count; ++token) {
    std::vector<int32_t> pool(used);
    std::iota(pool.begin(), pool.end(), 0);
    for (int i = 0; i < top_k; ++i) {
      std::swap(pool[i], pool[i + Hash(40, token, i) % (used - i)]);
      ids.push_back(pool[i]);
    }
  }
  return ids;
}

// Softplus has three ranges, so its rows take turns to be wide or far below 0.
Values Logits(Flavor flavor, Scoring scoring) {
  Values noise = Noise(44, 2, flavor);
  if (scoring != Scoring::kSqrtSoftplus) return noise;
  return [=](int row, int col) {
    const float x = noise(row, col);
    return row % 6 == 2 ? 8 * x : row % 6 == 3 ? x - 16 : row % 6 == 5 ? x - 88 : x;
  };
}

}  // namespace

RouterLogitsArgs NoisyRouterLogits(Rig& rig, RowsSpec spec, RowRange rows, int experts, DType out) {
  const Values weight = Noise(41, 0.1f);
  return {NoisyInput(rig, spec, rows, 42),
          rig.Array({0, experts * spec.cols}, [&](int i) { return weight(0, i); }),
          rig.Output(rows.count, experts, out)};
}

RouteArgs RouteOf(Rig& rig, const Matrix& logits, Flavor bias, RoutingRule rule, DType rounding) {
  const auto bias_of = [values = Noise(43, 0.125f, bias)](int expert) { return values(0, expert); };
  return {
      .logits = logits,
      .bias = rule.scoring != Scoring::kSoftmax ? rig.Array({0, logits.cols}, bias_of) : nullptr,
      .rule = rule,
      .weight_rounding = rounding,
      .expert_ids = rig.OutputArray<int32_t>(logits.rows * rule.top_k),
      .weights = rig.OutputArray<float>(logits.rows * rule.top_k)};
}

void AddTable(Rig& rig, RowRange rows, RouteArgs& args) {
  constexpr int kVocabulary = 11;
  args.bias = nullptr;
  args.table = rig.Array(Choices({0, kVocabulary}, args.rule.top_k, args.logits.cols));
  args.token_ids = rig.Array(rows, [](int row) { return (3 + row * 7) % kVocabulary; });
}

DispatchArgs DispatchOf(Rig& rig, const int32_t* expert_ids, int tokens, int top_k, int experts) {
  return {.expert_ids = expert_ids,
          .tokens = tokens,
          .top_k = top_k,
          .num_experts = experts,
          .offsets = rig.OutputArray<int32_t>(experts + 1),
          .sources = rig.OutputArray<int32_t>(tokens * top_k),
          .slot_rows = rig.OutputArray<int32_t>(tokens * top_k)};
}

void Collect(Rig& rig, const DispatchArgs& args) {
  rig.Collect(args.offsets, args.num_experts + 1);
  rig.Collect(args.sources, args.tokens * args.top_k);
  rig.Collect(args.slot_rows, args.tokens * args.top_k);
}

CombineArgs NoisyCombine(Rig& rig, RowsSpec spec, RowRange rows, int top_k, int experts) {
  const int all_slots = spec.rows * top_k;
  const RowRange slots{rows.first * top_k, rows.count * top_k};
  const Values weight = Noise(45);
  return {.rows = NoisyInput(rig, spec, {0, all_slots}, 46),
          .expert_ids = rig.Array(Choices(rows, top_k, experts)),
          .weights = rig.Array(slots, [&](int slot) { return weight(0, slot); }),
          .slot_rows = rig.Array(slots, [&](int slot) { return all_slots - 1 - slot; }),
          .top_k = top_k,
          .out = rig.Output(rows.count, spec.cols, spec.dtype)};
}

OpCase RouterLogitsCase(RowsSpec spec, int experts, DType out) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const RouterLogitsArgs args = NoisyRouterLogits(rig, spec, rows, experts, out);
    rig.ops().RouterLogits(args);
    rig.Collect(args.out);
  };
  const std::string name =
      absl::StrFormat("%s, %d experts to %s", Describe("RouterLogits", spec), experts, NameOf(out));
  return {name, spec.rows, run, {spec.cols}};
}

OpCase RouteCase(RowsSpec logits, RoutingRule rule, DType weight_rounding, bool table) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const int slots = rows.count * rule.top_k;
    const Matrix input =
        rig.Input(rows, logits.cols, logits.dtype, Logits(logits.flavor, rule.scoring));
    RouteArgs args = RouteOf(rig, input, logits.flavor, rule, weight_rounding);
    if (table) AddTable(rig, rows, args);
    rig.ops().Route(args);
    rig.Collect(args.expert_ids, slots);
    rig.Collect(args.weights, slots);
  };
  const std::string name = absl::StrFormat("%s, %s, to %s", Describe("Route", logits),
                                           Describe(rule, table), NameOf(weight_rounding));
  return {name, logits.rows, run};
}

OpCase DispatchCase(int tokens, int top_k, int experts, int used) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const DispatchArgs args =
        DispatchOf(rig, rig.Array(Choices(rows, top_k, used)), rows.count, top_k, experts);
    rig.ops().Dispatch(args);
    Collect(rig, args);
  };
  return {.name = absl::StrFormat("Dispatch %dx%d to %d of %d", tokens, top_k, used, experts),
          .rows = tokens,
          .run = run,
          .rows_are_independent = false};
}

OpCase ShareCase(RowsSpec spec, int top_k, int experts, int first, int count) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const int slots = rows.count * top_k;
    int32_t* ids = rig.OutputArray<int32_t>(slots);
    const int32_t* shifted = rig.Array({0, experts}, [](int expert) { return expert - 1; });
    const int32_t* choices = rig.Array(Choices(rows, top_k, experts));
    int32_t* places = rig.OutputArray<int32_t>(slots);
    DispatchArgs args = DispatchOf(rig, ids, rows.count, top_k, count);
    args.first_expert = first;
    const Matrix sorted = rig.Output(slots, spec.cols, spec.dtype);
    const Matrix by_slot = NoisyInput(rig, spec, {0, slots}, 71);
    const Matrix weights = rig.Output(count * spec.cols, spec.cols, spec.dtype);

    Backend& backend = rig.backend();
    const Matrix noise = NoisyInput(rig, spec, {0, weights.rows}, 72);
    const Matrix dense = Matrix::Dense(weights.data, spec.dtype, weights.rows, spec.cols);
    backend.ops().CopyRows({.count = dense.rows, .from = noise, .to = dense});
    const Weight weight{dense.data, spec.dtype, count,
                        spec.cols,  spec.cols,  spec.cols * dense.stride};
    backend.ops().LookUp({slots, choices, shifted, 0, ids});
    backend.ops().LookUp({slots, choices, shifted, 3, places});
    backend.ops().Dispatch(args);
    backend.ops().MatMul({.x = NoisyInput(rig, spec, rows, 70),
                          .weight = weight,
                          .groups = {args.offsets, args.sources},
                          .out = sorted});
    backend.ops().CopyRows({slots, sorted, args.slot_rows, by_slot});
    rig.Collect(places, slots);
    rig.Collect(args.offsets, count + 1);
    rig.Collect(args.slot_rows, slots);
    rig.Collect(by_slot);
  };
  return {.name = absl::StrFormat("%s, a rank's %d of %d experts", Describe("Dispatch", spec),
                                  count, experts),
          .rows = spec.rows,
          .run = run,
          .widths = {spec.cols},
          .rows_are_independent = false};
}

OpCase CombineCase(RowsSpec spec, int top_k, int experts) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const CombineArgs args = NoisyCombine(rig, spec, rows, top_k, experts);
    rig.ops().Combine(args);
    rig.Collect(args.out);
  };
  const std::string name = absl::StrFormat("%s, top %d", Describe("Combine", spec), top_k);
  return {name, spec.rows, run, {spec.cols}};
}

}  // namespace lockstep::check
