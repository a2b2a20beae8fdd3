#include "absl/strings/str_format.h"
#include "kernels/check/cases.h"

namespace lockstep::check {
namespace {

const float* NormWeight(Rig& rig, DType dtype, int width, uint64_t seed) {
  return rig.Array({0, width}, [&](int i) { return RoundTo(dtype, 1 + Noise(seed, 0.3f)(0, i)); });
}

// The cache holds the rows backward.
PrepareQkvArgs Preparing(Rig& rig, RowRange rows, const QkvSpec& spec, const Matrix& q,
                         const Matrix& k, const Matrix& v) {
  constexpr int kPositions = 11;
  const auto norm = [&](uint64_t seed) {
    return spec.norm ? NormWeight(rig, q.dtype, spec.head_dim, seed) : nullptr;
  };
  const Values table = Noise(63, 0.4f);
  return {.q = q,
          .k = k,
          .v = v,
          .head_dim = spec.head_dim,
          .q_norm = norm(67),
          .k_norm = norm(68),
          .epsilon = 1e-5f,
          .high_precision = spec.high_precision || spec.rounds_once,
          .k_fp32 = spec.high_precision ? rig.Output(rows.count, k.cols, DType::kF32) : Matrix{},
          .rotary_dim = spec.rotary_dim,
          .positions = rig.Array(rows, [](int row) { return row * 3 % kPositions; }),
          .table = rig.Array({0, kPositions * spec.rotary_dim}, [&](int i) { return table(0, i); }),
          .rope_fp32 = spec.rope_fp32,
          .k_cache = rig.Output(rows.count, k.cols, q.dtype),
          .v_cache = rig.Output(rows.count, k.cols, q.dtype),
          .cache_rows = rig.Array({0, rows.count}, [&](int i) { return rows.count - 1 - i; })};
}

// Those rows of any view, or all of them in order.
void CollectRows(Rig& rig, const Matrix& from, const int32_t* rows = nullptr) {
  const Matrix copy = rig.Output(from.rows, from.cols, from.dtype);
  rig.ops().CopyRows({from.rows, from, rows, copy});
  rig.Collect(copy);
}

void CollectCaches(Rig& rig, const PrepareQkvArgs& args) {
  CollectRows(rig, args.k_cache, args.cache_rows);
  CollectRows(rig, args.v_cache, args.cache_rows);
}

std::string Describe(const char* op, const RowsSpec& q, const QkvSpec& spec) {
  return absl::StrFormat("%s, %d KV heads, rotating %d of %d%s%s%s", Describe(op, q), spec.kv_heads,
                         spec.rotary_dim, spec.head_dim, spec.rope_fp32 ? " in fp32" : "",
                         spec.rounds_once ? ", normalised with one rounding"
                         : spec.norm      ? ", normalised"
                                          : "",
                         spec.high_precision ? " in high precision" : "");
}

}  // namespace

OpCase AddNormCase(RowsSpec spec, bool dense, int top_k, float multiplier, bool high_precision) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const AddNormArgs args{
        .x = NoisyInput(rig, spec, rows, 60),
        .dense = dense ? NoisyInput(rig, spec, rows, 61) : Matrix{},
        .routed = top_k > 0 ? NoisyCombine(rig, spec, rows, top_k, 2 * top_k) : CombineArgs{},
        .multiplier = multiplier,
        .weight = NormWeight(rig, spec.dtype, spec.cols, 62),
        .epsilon = 1e-5f,
        .out = rig.Output(rows.count, spec.cols, spec.dtype),
        .high_precision = high_precision};
    rig.ops().AddNorm(args);
    rig.Collect(args.x);
    rig.Collect(args.out);
  };
  const std::string name = absl::StrFormat(
      "%s, %s and top %d times %g%s", Describe("AddNorm", spec), dense ? "dense" : "no dense",
      top_k, multiplier, high_precision ? " in high precision" : "");
  return {name, spec.rows, run, {spec.cols}};
}

OpCase PrepareQkvCase(RowsSpec q, const QkvSpec& spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const RowsSpec kv{q.rows, spec.kv_heads * spec.head_dim, q.dtype, q.flavor};
    const PrepareQkvArgs args =
        Preparing(rig, rows, spec, NoisyInput(rig, q, rows, 64, 3),
                  NoisyInput(rig, kv, rows, 65, 3), NoisyInput(rig, kv, rows, 66));
    rig.ops().PrepareQkv(args);
    rig.Collect(args.q);
    CollectCaches(rig, args);
  };
  return {Describe("PrepareQkv", q, spec), q.rows, run, {q.cols}, spec.head_dim};
}

OpCase ProjectQkvCase(RowsSpec q, const QkvSpec& spec, int inputs, int further) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const int kv_cols = spec.kv_heads * spec.head_dim;
    const Matrix qkv = rig.Output(rows.count, q.cols + 2 * kv_cols + further, q.dtype);
    const Weight shape{.dtype = q.dtype, .rows = qkv.cols, .cols = inputs, .packed = true};
    // These few values have products and sums that are exact, so every arithmetic agrees on them.
    // The bias hides the sign of a zero sum, which no hardware record confirms.
    const ProjectQkvArgs args{
        {.x = rig.Input(rows, inputs, q.dtype, Noise(69, 1, Flavor::kTied)),
         .weight = rig.MakeWeight(shape, Noise(70, 1, Flavor::kTied)),
         .bias = NormWeight(rig, q.dtype, qkv.cols, 71),
         .out = qkv},
        Preparing(rig, rows, spec, qkv.Cols(0, q.cols), qkv.Cols(q.cols, kv_cols),
                  qkv.Cols(q.cols + kv_cols, kv_cols))};
    rig.ops().ProjectQkv(args);
    CollectRows(rig, args.prepare.q);
    CollectCaches(rig, args.prepare);
    if (further > 0) CollectRows(rig, qkv.Cols(qkv.cols - further, further));
  };
  const std::string name = absl::StrFormat("%s, from %d", Describe("ProjectQkv", q, spec), inputs);
  return {name, q.rows, run, {q.cols, inputs}, spec.head_dim};
}

OpCase FusedRouterCase(RowsSpec x, int experts, DType logits, RoutingRule rule, bool table) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const RouterLogitsArgs router = NoisyRouterLogits(rig, x, rows, experts, logits);
    RouteArgs route = RouteOf(rig, router.out, Flavor::kSmooth, rule, logits);
    if (table) AddTable(rig, rows, route);
    rig.ops().FusedRouter({router, route});
    rig.Collect(router.out);
    rig.Collect(route.expert_ids, rows.count * rule.top_k);
    rig.Collect(route.weights, rows.count * rule.top_k);
  };
  const std::string name = absl::StrFormat("%s, %d experts in %s, %s", Describe("FusedRouter", x),
                                           experts, NameOf(logits), Describe(rule, table));
  return {name, x.rows, run, {x.cols}};
}

OpCase BiasedRouterCase(RowsSpec x, int experts, DType logits) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const RoutingRule rule{Scoring::kSoftmax, 4, /*normalize=*/true};
    const auto biased = [&] {
      RouterLogitsArgs args = NoisyRouterLogits(rig, x, rows, experts, logits);
      args.bias = NormWeight(rig, logits, experts, 72);
      return args;
    };
    const RouterLogitsArgs alone = biased(), fused = biased();
    const RouteArgs route = RouteOf(rig, fused.out, Flavor::kSmooth, rule, logits);
    rig.ops().RouterLogits(alone);
    rig.ops().FusedRouter({fused, route});
    rig.Collect(alone.out);
    rig.Collect(fused.out);
    rig.Collect(route.expert_ids, rows.count * rule.top_k);
  };
  const std::string name = absl::StrFormat("%s, %d experts in %s, with a bias",
                                           Describe("FusedRouter", x), experts, NameOf(logits));
  return {name, x.rows, run, {x.cols}};
}

OpCase RouterDispatchCase(RowsSpec x, int experts, RoutingRule rule) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const int slots = rows.count * rule.top_k;
    const RouterLogitsArgs router = NoisyRouterLogits(rig, x, rows, experts, DType::kF32);
    const RouteArgs route = RouteOf(rig, router.out, Flavor::kSmooth, rule, DType::kF32);
    const DispatchArgs dispatch =
        DispatchOf(rig, route.expert_ids, rows.count, rule.top_k, experts);
    rig.ops().FusedRouter({router, route, dispatch});
    rig.Collect(route.expert_ids, slots);
    Collect(rig, dispatch);
  };
  return {.name = absl::StrFormat("%s, %d experts, %s, dispatched", Describe("FusedRouter", x),
                                  experts, Describe(rule, /*table=*/false)),
          .rows = x.rows,
          .run = run,
          .widths = {x.cols},
          .rows_are_independent = false};
}

}  // namespace lockstep::check
