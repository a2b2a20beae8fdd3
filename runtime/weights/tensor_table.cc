#include "runtime/weights/tensor_table.h"

#include "runtime/weights/attention_tensors.h"
#include "runtime/weights/deepseek_v4_names.h"
#include "runtime/weights/table_builder.h"

namespace lockstep {
namespace {

using Role = Slot::Role;

class Decoder {
 public:
  Decoder(const ModelConfig& config, Precision precision, ExpertSplit split, const Backend& backend,
          Arena& arena)
      : config_(config),
        precision_(precision),
        split_(split),
        add_(precision.dtype, backend, arena, table_) {}

  TensorTable Build() && {
    Weights& weights = table_.weights;
    weights.embedding = add_.Linear("model.embed_tokens", vocab_, hidden_);
    for (int i = 0; i < config_.layers(); ++i) weights.layers.push_back(Layer(i));
    weights.head_input = {Streams("model.hc_head.hc_", /*writes=*/false),
                          add_.Norm("model.norm", hidden_)};
    if (config_.tied_embeddings) {
      weights.lm_head = weights.embedding;
      table_.entries["lm_head.weight"] = table_.entries["model.embed_tokens.weight"];
    } else {
      weights.lm_head = add_.Linear("lm_head", vocab_, hidden_);
    }
    NoteQuantization();
    if (config_.model_type == "deepseek_v4") AddDeepseekV4Names(table_);
    return std::move(table_);
  }

 private:
  void NoteQuantization() {
    const QuantizationConfig& quantization = config_.quantization;
    table_.scale_suffix = quantization.scale_suffix;
    for (Slot& slot : table_.slots) {
      if (slot.role != Role::kMatrix && slot.role != Role::kRouter) continue;
      slot.stored =
          ForWidth(slot.is_expert() ? quantization.experts : quantization.matrices, slot.cols);
    }
  }

  LayerWeights Layer(int index) {
    const std::string prefix = absl::StrCat("model.layers.", index, ".");
    LayerWeights layer;
    layer.attention_input = {Streams(prefix + "attn_hc.", /*writes=*/true),
                             add_.Norm(prefix + "input_layernorm", hidden_)};
    AddAttention(add_, config_, index, prefix + "self_attn.", layer);
    layer.mlp_input = {Streams(prefix + "ffn_hc.", /*writes=*/true),
                       add_.Norm(prefix + "post_attention_layernorm", hidden_)};
    if (config_.layer_is_moe[index]) {
      const std::vector<bool>& hashed = config_.moe.layer_is_hashed;
      layer.moe = Router(prefix, !hashed.empty() && hashed[index]);
      layer.moe.experts = Experts(prefix, config_.quantization.keeps(index));
      layer.moe.shared = SharedExperts(prefix);
    } else {
      layer.dense =
          Mlp(prefix + "mlp.", {config_.dense_width, "intermediate_size"}, config_.dense_bias);
    }
    return layer;
  }

  StreamWeights Streams(const std::string& prefix, bool writes) {
    const HyperConnectionRule& rule = config_.streams;
    if (rule.streams == 0) return {};
    const Extent count = writes ? Extent{rule.coefficients(), "(2 + hc_mult) * hc_mult"}
                                : Extent{rule.streams, "hc_mult"};
    const Extent all{rule.streams * hidden_.size, "hc_mult * hidden_size"};
    return {.coefficients = count.size,
            .projection = add_.Wide(prefix + "fn", {count, all}),
            .scale = add_.Wide(prefix + "scale", {{writes ? 3 : 1, "model_type"}}),
            .base = add_.Wide(prefix + "base", {count})};
  }

  MlpWeights Mlp(const std::string& prefix, const Extent& width, bool bias) {
    return {.gate = add_.Linear(prefix + "gate_proj", width, hidden_),
            .up = add_.Linear(prefix + "up_proj", width, hidden_),
            .down = add_.Linear(prefix + "down_proj", hidden_, width),
            .gate_bias = bias ? add_.Bias(prefix + "gate_proj", width) : nullptr,
            .up_bias = bias ? add_.Bias(prefix + "up_proj", width) : nullptr,
            .down_bias = bias ? add_.Bias(prefix + "down_proj", hidden_) : nullptr};
  }

  MoeWeights Router(const std::string& prefix, bool hashed) {
    const MoeConfig& moe = config_.moe;
    const Extent experts{moe.experts, moe.experts_key};
    MoeWeights weights;

    Slot router = add_.ArraySlot(prefix + moe.names.router[0], Role::kRouter, {experts, hidden_},
                                 precision_.gate_dtype());
    router.canonical_name = prefix + "mlp.gate.weight";
    add_.Name(prefix, moe.names.router, {{experts, hidden_}, {add_.Keep(router)}});
    weights.router = static_cast<float*>(router.array);
    if (hashed) {
      const std::vector<Extent> shape = {vocab_, {moe.rule.top_k, "num_experts_per_tok"}};
      const Slot ids =
          add_.ArraySlot(prefix + "mlp.gate.tid2eid", Role::kExpertIds, shape, DType::kF32);
      add_.Add(shape, ids);
      weights.expert_table = static_cast<int32_t*>(ids.array);
    } else if (moe.rule.scoring != Scoring::kSoftmax) {
      weights.router_bias = add_.Wide(prefix + "mlp.gate.e_score_correction_bias", {experts});
    }
    return weights;
  }

  MlpWeights SharedExperts(const std::string& prefix) {
    const MoeConfig& moe = config_.moe;
    if (moe.shared_width == 0) return {};
    const Extent width{moe.shared_width, moe.width_key + " * n_shared_experts"};
    return Mlp(prefix + "mlp.shared_experts.", width, /*bias=*/false);
  }

  MlpWeights Experts(const std::string& prefix, bool quantized) {
    const MoeConfig& moe = config_.moe;
    const Extent experts{moe.experts, moe.experts_key};
    const Extent width{moe.width, moe.width_key};
    const auto matrices = [&](int rows, int cols) {
      return add_.NewWeight(
          split_.count(), rows, cols,
          quantized ? ForWidth(config_.quantization.experts, cols) : Quantization());
    };
    const MlpWeights weights{.gate = matrices(moe.width, hidden_.size),
                             .up = matrices(moe.width, hidden_.size),
                             .down = matrices(hidden_.size, moe.width)};
    TensorEntry gate_up{.shape = {experts, {2 * moe.width, "2 * " + moe.width_key}, hidden_}};
    TensorEntry down{.shape = {experts, hidden_, width}};
    for (int e = 0; e < moe.experts; ++e) {
      const auto slot = [&](const char* name, const std::string& fused_name, const Weight& weight,
                            const std::vector<Extent>& shape) {
        Slot own =
            TableBuilder::MatrixSlot(absl::StrCat(prefix, "mlp.experts.", e, ".", name, ".weight"),
                                     weight, e - split_.first(), 0, weight.rows);
        own.rank = split_.OwnerOf(e);
        if (moe.names.per_expert) return add_.Add(shape, own);
        own.name = prefix + fused_name;
        return add_.Keep(own);
      };
      gate_up.slots.push_back(
          slot("gate_proj", moe.names.gate_up[0], weights.gate, {width, hidden_}));
      gate_up.slots.push_back(slot("up_proj", moe.names.gate_up[0], weights.up, {width, hidden_}));
      down.slots.push_back(slot("down_proj", moe.names.down[0], weights.down, {hidden_, width}));
    }
    add_.Name(prefix, moe.names.gate_up, gate_up);
    add_.Name(prefix, moe.names.down, down);
    return weights;
  }

  const ModelConfig& config_;
  const Precision precision_;
  const ExpertSplit split_;
  const Extent hidden_{config_.hidden_size, "hidden_size"};
  const Extent vocab_{config_.vocab_size, "vocab_size"};
  TensorTable table_;
  TableBuilder add_;
};

}  // namespace

TensorTable LayOutTensors(const ModelConfig& config, Precision precision, ExpertSplit split,
                          const Backend& backend, Arena& arena) {
  return Decoder(config, precision, split, backend, arena).Build();
}

}  // namespace lockstep
