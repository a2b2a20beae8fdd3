// A dropless mixture-of-experts (MoE) layer: a router, routed experts, and any shared expert.
//
// Every rank of a tensor-parallel group routes all of its tokens. Without expert parallelism each
// then computes and combines its own columns of every expert. With it, each takes its own run of
// the tokens to their experts' ranks.
#include <algorithm>
#include <span>

#include "runtime/models/layers/expert_tensors.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

class MoeLayer final : public Sublayer {
 public:
  explicit MoeLayer(Moe spec) : spec_(std::move(spec)) {}

  void Declare(Builder& builder, int index) override {
    const std::string prefix = builder.spec.LayerPrefix(index);
    const Capacity& capacity = builder.capacity;
    const int top_k = spec_.rule.top_k, slots = capacity.tokens * top_k;
    DeclareRouter(builder, prefix);
    const FeedForward::Activation activation{spec_.swiglu_limit, spec_.swiglu_form};
    experts_ =
        FeedForward(builder, DeclareExperts(builder, spec_, index), activation,
                    {GemmShape::Kind::kExperts, top_k}, capacity.exchanged_rows.value_or(slots));
    if (has_shared()) {
      shared_ = FeedForward(builder, prefix + builder.spec.names.shared_expert,
                            builder.Width({spec_.shared_width, spec_.shared_key}),
                            /*bias=*/false, activation);
    }
    if (spec_.shared_gate) {
      shared_gate_ = builder.tensors.Rounded(prefix + "mlp.shared_expert_gate.weight",
                                             {{1, "model_type"}, builder.hidden});
    }

    Arena& scratch = builder.memory.scratch;
    if (index < builder.spec.num_layers()) {
      const auto earlier = std::span(builder.spec.layers).first(index);
      earlier_routes_ = std::ranges::count_if(earlier, &LayerSpec::Find<Moe>) * top_k;
      routes_ = builder.Routes();
    } else {  // The MTP head's choices are no part of a sample's routes.
      routes_ = scratch.Array<int32_t>(slots);
    }
    route_.logits = builder.Rows(spec_.experts, builder.rounding.router_logits);
    route_.weights = scratch.Array<float>(slots);
    dispatch_ = {.top_k = top_k,
                 .num_experts = spec_.experts,
                 .offsets = scratch.Array<int32_t>(spec_.experts + 1),
                 .sources = scratch.Array<int32_t>(slots),
                 .slot_rows = scratch.Array<int32_t>(slots)};

    group_ = builder.group;
    columns_ = builder.Split(builder.hidden.size);
    gather_ = builder.Gather(columns_);
    const int own_cols = columns_.Own(builder.hidden.size);
    expert_rows_ =
        scratch.Rows(capacity.exchanged_rows ? 0 : slots, own_cols, builder.rounding.activations);
    if (columns_.splits()) {
      sums_ = builder.Rows(capacity.exchanged_rows ? builder.hidden.size : own_cols);
    }
  }

  Result Run(const Pass& pass, const Matrix& x, const Matrix& out) const override {
    Ops& ops = pass.ops;
    const int top_k = spec_.rule.top_k;
    RouteArgs route = route_;
    route.logits.rows = x.rows;
    route.expert_ids = routes_ + earlier_routes_ * x.rows;
    route.token_ids = pass.batch.token_ids.data;
    DispatchArgs dispatch = dispatch_;
    dispatch.expert_ids = route.expert_ids;
    dispatch.tokens = x.rows;
    // With other ranks, the exchange sorts the slots once all ranks' tokens have arrived.
    ops.FusedRouter({{.x = x, .weight = router_, .out = route.logits, .bias = logits_bias_},
                     route,
                     pass.exchange == nullptr ? dispatch : DispatchArgs{}});
    pass.Trace("router.logits", route.logits);
    pass.Trace("router.expert_ids", route.expert_ids, top_k);
    pass.Trace("router.weights", route.weights, top_k);

    const CombineArgs routed{expert_rows_.Rows(0, x.rows * top_k), route.expert_ids, route.weights,
                             dispatch.slot_rows, top_k};
    return pass.exchange == nullptr ? RunHere(pass, x, routed, out)
                                    : RunExchanged(pass, x, routed, out);
  }

 private:
  bool has_shared() const { return spec_.shared_width > 0; }

  Result RunHere(const Pass& pass, const Matrix& x, const CombineArgs& routed,
                 const Matrix& out) const {
    Ops& ops = pass.ops;
    const RowGroups groups{dispatch_.offsets, dispatch_.sources};
    const ColumnGather::Pending activation = experts_.Activate(ops, x, routed.rows.rows, groups);
    if (has_shared()) {
      ColumnGather::Run(ops, {activation, shared_.Activate(ops, x, x.rows)});
    } else {
      ColumnGather::Run(ops, {activation});
    }
    experts_.Project(ops, routed.rows, groups);
    const Matrix own = gather_.Own(out);
    Result result{.routed = routed};
    pass.Trace("experts.out", result, own, columns_);
    if (has_shared()) {
      result.dense = FinishShared(pass, x, columns_.splits() ? sums_.Rows(0, x.rows) : out);
    }
    if (!columns_.splits()) return result;
    if (own.cols > 0) ops.SublayerResult(result.dense, result.routed, own);
    gather_.Run(ops, out);
    return {out};
  }

  Result RunExchanged(const Pass& pass, const Matrix& x, CombineArgs routed,
                      const Matrix& out) const {
    Ops& ops = pass.ops;
    const auto tokens_of = [&](int rank) { return EvenShard(x.rows, rank, group_.layout.tp); };
    const Shard own = tokens_of(group_.layout.tp_rank());
    int32_t* const ids = routes_ + earlier_routes_ * x.rows + int64_t{own.first} * routed.top_k;
    routed.expert_ids = ids;
    routed.weights += int64_t{own.first} * routed.top_k;
    const ExpertExchange::Work work = pass.exchange->Scatter(x.Rows(own.first, own.count), ids);
    experts_.Run(ops, work.x, work.out, work.groups);
    pass.exchange->Gather(work, routed);

    Result result{.routed = routed};
    if (columns_.splits()) {
      result = {sums_.Rows(0, x.rows)};
      ops.SublayerResult({}, routed, sums_.Rows(own.first, own.count));
      group_.GatherRows(result.dense, tokens_of);
    }
    pass.Trace("experts.out", result, out);
    if (!has_shared()) return result;
    ColumnGather::Run(ops, {shared_.Activate(ops, x, x.rows)});
    FinishShared(pass, x, gather_.Own(out));
    if (!columns_.splits()) return {out, routed};
    gather_.Run(ops, out);
    ops.Add({.x = result.dense, .delta = out});
    return result;
  }

  // After its activation. `out` has this rank's columns.
  Matrix FinishShared(const Pass& pass, const Matrix& x, const Matrix& out) const {
    shared_.Project(pass.ops, out);
    pass.Trace("shared_experts.activation", shared_.activation());
    if (spec_.shared_gate && out.cols > 0) pass.ops.SigmoidGate({out, x, shared_gate_, out});
    pass.Trace("shared_experts.out", out, columns_);
    return out;
  }

  void DeclareRouter(Builder& builder, const std::string& prefix) {
    TableBuilder& add = builder.tensors;
    const std::vector<std::string>& names = builder.spec.names.router;
    const Extent experts{spec_.experts, spec_.experts_key};
    Slot router = add.ArraySlot(prefix + names[0], Slot::Role::kRouter, {experts, builder.hidden},
                                builder.rounding.router_logits);
    router.canonical_name = prefix + TensorNames::kRouter;
    add.Name(prefix, names, {{experts, builder.hidden}, {add.Keep(router)}});
    router_ = static_cast<float*>(router.array);
    if (spec_.bias) {
      const std::string module = names[0].substr(0, names[0].rfind('.'));
      Slot bias = add.ArraySlot(prefix + module + ".bias", Slot::Role::kArray, {experts},
                                builder.rounding.router_logits);
      bias.canonical_name = prefix + TensorNames::kRouterBias;
      add.Add({experts}, bias);
      logits_bias_ = static_cast<float*>(bias.array);
    }

    route_ = {.rule = spec_.rule, .weight_rounding = builder.rounding.routing_weights};
    if (spec_.hashed) {
      const std::vector<Extent> shape = {builder.vocab, {spec_.rule.top_k, "num_experts_per_tok"}};
      const Slot ids =
          add.ArraySlot(prefix + "mlp.gate.tid2eid", Slot::Role::kExpertIds, shape, DType::kF32);
      add.Add(shape, ids);
      route_.table = static_cast<int32_t*>(ids.array);
    }
    if (spec_.has_router_bias()) {
      route_.bias = add.Fp32(prefix + "mlp.gate.e_score_correction_bias", {experts});
    }
  }

  const Moe spec_;
  const float *router_ = nullptr, *logits_bias_ = nullptr, *shared_gate_ = nullptr;
  RouteArgs route_;  // These two have all that does not depend on the step.
  DispatchArgs dispatch_;
  FeedForward experts_, shared_;
  TensorGroup group_;
  Partition columns_;  // of the result
  ColumnGather gather_;
  Matrix expert_rows_;
  Matrix sums_;  // with tensor parallelism: the shared expert's share, or the combined rows
  int32_t* routes_ = nullptr;
  int64_t earlier_routes_ = 0;  // of a token, in the layers before this one
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const Moe& spec) { return std::make_unique<MoeLayer>(spec); }

}  // namespace lockstep
