// A dropless mixture-of-experts (MoE) layer: a router, routed experts, and any shared expert.
#include <algorithm>
#include <span>

#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/sublayer.h"

namespace lockstep {
namespace {

class MoeLayer final : public Sublayer {
 public:
  explicit MoeLayer(Moe spec) : spec_(std::move(spec)) {}

  void Declare(Builder& builder, int index) override {
    const std::string prefix = LayerPrefix(index);
    const Capacity& capacity = builder.capacity;
    const int top_k = spec_.rule.top_k, slots = capacity.tokens * top_k;
    DeclareRouter(builder, prefix);
    experts_ = FeedForward(builder,
                           DeclareExperts(builder, prefix, builder.spec.quantization.keeps(index)),
                           spec_.swiglu_limit, {GemmShape::Kind::kExperts, top_k},
                           capacity.exchanged_rows.value_or(slots));
    if (spec_.shared_width > 0) {
      shared_ = FeedForward(builder, prefix + "mlp.shared_experts.",
                            {spec_.shared_width, spec_.width_key + " * n_shared_experts"},
                            /*bias=*/false, spec_.swiglu_limit);
    }

    Arena& scratch = builder.memory.scratch;
    const auto earlier = std::span(builder.spec.layers).first(index);
    earlier_routes_ = std::ranges::count_if(earlier, &LayerSpec::Find<Moe>) * top_k;
    routes_ = builder.Routes();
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
    ops.FusedRouter({{.x = x, .weight = router_, .out = route.logits},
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

  // Every expert has its slots on every rank, and memory on the one that holds it.
  FeedForward::Tensors DeclareExperts(Builder& builder, const std::string& prefix,
                                      bool quantized) const {
    TableBuilder& add = builder.tensors;
    const TensorNames& names = builder.spec.names;
    const Extent& hidden = builder.hidden;
    const Extent experts{spec_.experts, spec_.experts_key};
    const Extent width = builder.Width({spec_.width, spec_.width_key});
    const Shard shard = builder.layout.ExpertsOf(builder.layout.rank, experts.size);
    const auto matrices = [&](int rows, int cols) {
      const Quantization kept = ForWidth(builder.spec.quantization.experts, cols);
      return add.NewWeight(shard.count, rows, cols, quantized ? kept : Quantization());
    };
    const FeedForward::Tensors tensors{.gate = matrices(width.size, hidden.size),
                                       .up = matrices(width.size, hidden.size),
                                       .down = matrices(hidden.size, width.size)};
    if (!builder.lists_tensors) return tensors;

    TensorEntry gate_up{.shape = {experts, {2 * width.size, "2 * " + width.origin}, hidden}};
    TensorEntry down{.shape = {experts, hidden, width}};
    for (int expert = 0; expert < experts.size; ++expert) {
      const auto slot = [&](const char* name, const std::string& fused_name, const Weight& weight,
                            const std::vector<Extent>& shape) {
        Slot own =
            TableBuilder::MatrixSlot(absl::StrCat(prefix, TensorNames::kExperts, expert, ".", name),
                                     weight, expert - shard.first, 0, weight.rows);
        own.is_expert = true;
        own.rank = builder.layout.OwnerOf(expert, experts.size);
        if (names.per_expert) return add.Add(shape, own);
        own.name = prefix + fused_name;
        return add.Keep(own);
      };
      gate_up.slots.push_back(
          slot(TensorNames::kGate, names.gate_up[0], tensors.gate, {width, hidden}));
      gate_up.slots.push_back(
          slot(TensorNames::kUp, names.gate_up[0], tensors.up, {width, hidden}));
      down.slots.push_back(slot(TensorNames::kDown, names.down[0], tensors.down, {hidden, width}));
    }
    add.Name(prefix, names.gate_up, gate_up);
    add.Name(prefix, names.down, down);
    return tensors;
  }

  const Moe spec_;
  const float* router_ = nullptr;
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
