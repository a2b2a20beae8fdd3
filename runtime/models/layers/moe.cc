// A dropless mixture-of-experts (MoE) layer: a router, routed experts, and any shared expert.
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
    if (spec_.shared_width > 0) {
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
    expert_rows_ = scratch.Rows(capacity.exchanged_rows ? 0 : slots, builder.hidden.size,
                                builder.rounding.activations);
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

    Result result{.routed = {expert_rows_.Rows(0, x.rows * top_k), route.expert_ids, route.weights,
                             dispatch.slot_rows, top_k}};
    if (pass.exchange == nullptr) {
      experts_.Run(ops, x, result.routed.rows, {dispatch.offsets, dispatch.sources});
    } else {
      const ExpertExchange::Work work = pass.exchange->Scatter(x, route.expert_ids);
      experts_.Run(ops, work.x, work.out, work.groups);
      pass.exchange->Gather(work, result.routed);
    }
    pass.Trace("experts.out", result, out);
    if (spec_.shared_width > 0) {
      result.dense = shared_.Run(ops, x, out);
      pass.Trace("shared_experts.activation", shared_.activation());
      if (spec_.shared_gate) ops.SigmoidGate({result.dense, x, shared_gate_, result.dense});
      pass.Trace("shared_experts.out", result.dense);
    }
    return result;
  }

 private:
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
  Matrix expert_rows_;
  int32_t* routes_ = nullptr;
  int64_t earlier_routes_ = 0;  // of a token, in the layers before this one
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const Moe& spec) { return std::make_unique<MoeLayer>(spec); }

}  // namespace lockstep
