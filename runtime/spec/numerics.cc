#include "runtime/spec/numerics.h"

#include <array>
#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "loaders/json_file.h"

namespace lockstep {
namespace {

using Fields = nlohmann::ordered_json;

// The double that prints as this float does: 1e-06, and not 9.999999974752427e-07.
double AsWritten(float value) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), value).ptr;
  double shortest = 0;
  std::from_chars(digits.data(), end, shortest);
  return shortest;
}

template <typename OfLayer>
Fields ByLayer(const ModelSpec& spec, const OfLayer& of_layer) {
  Fields values = Fields::array();
  for (const LayerSpec& layer : spec.layers) values.push_back(of_layer(layer));
  return values;
}

// `describe` gives each layer's fields, or null. A value on which the layers agree is added once,
// and any other as a list by layer.
template <typename OfLayer>
void Merge(const ModelSpec& spec, const OfLayer& describe, Fields& fields) {
  const Fields layers = ByLayer(spec, describe);
  for (const Fields& layer : layers) {
    for (const auto& item : layer.items()) {
      const std::string& key = item.key();
      if (fields.contains(key)) continue;
      Fields values = Fields::array();
      for (const Fields& each : layers) values.push_back(each.contains(key) ? each[key] : Fields());
      const auto agrees = [&](const Fields& own) { return own.is_null() || own == item.value(); };
      fields[key] = std::all_of(values.begin(), values.end(), agrees) ? item.value() : values;
    }
  }
}

void OmitIf(const Fields& usual, const char* key, Fields& fields) {
  if (fields[key] == usual) fields.erase(key);
}

Fields Describe(const RopeSpec& rope) {
  Fields fields = {{"rope_type", rope.type}};
  for (const auto& [key, value] : rope.parameters) fields[key] = value;
  if (rope.table_factor != 1) fields["attention_factor"] = AsWritten(rope.table_factor);
  return fields;
}

Fields Describe(const Gqa& gqa, int rotary_dim) {
  Fields fields = {{"attention_type", "gqa"},
                   {"num_attention_heads", gqa.heads},
                   {"num_key_value_heads", gqa.kv_heads},
                   {"head_dim", gqa.head_dim},
                   {"attention_bias", gqa.qkv_bias},
                   {"o_proj_bias", gqa.output_bias},
                   {"use_qk_norm", gqa.qk_norm},
                   {"rotary_dim", rotary_dim}};
  if (gqa.sinks) fields["attention_sinks"] = true;
  if (gqa.output_gate) fields["attn_output_gate"] = true;
  return fields;
}

Fields Describe(const GatedDeltaNet& net, int /*rotary_dim*/) {
  return {{"attention_type", "gated_delta_net"},       {"linear_num_key_heads", net.key_heads},
          {"linear_num_value_heads", net.value_heads}, {"linear_key_head_dim", net.key_dim},
          {"linear_value_head_dim", net.value_dim},    {"linear_conv_kernel_dim", net.conv_taps}};
}

Fields Describe(const Mla& mla, int rotary_dim) {
  return {{"attention_type", "mla"},
          {"num_attention_heads", mla.heads},
          {"q_lora_rank", mla.q_lora_rank},
          {"kv_lora_rank", mla.kv_lora_rank},
          {"qk_nope_head_dim", mla.qk_nope_head_dim},
          {"qk_rope_head_dim", rotary_dim},
          {"v_head_dim", mla.v_head_dim},
          {"rope_interleave", mla.interleaved_rope}};
}

Fields Describe(const CompressedAttention& mixer, int rotary_dim) {
  return {{"attention_type", "compressed"},   {"num_attention_heads", mixer.heads},
          {"head_dim", mixer.head_dim},       {"qk_rope_head_dim", rotary_dim},
          {"q_lora_rank", mixer.q_lora_rank}, {"o_groups", mixer.output_groups},
          {"o_lora_rank", mixer.output_rank}, {"sliding_window", mixer.window}};
}

Fields Describe(const IndexerSpec& indexer) {
  return {{"index_n_heads", indexer.heads},
          {"index_head_dim", indexer.dim},
          {"index_topk", indexer.top_k},
          {"index_rope_interleave", indexer.interleaved_rope}};
}

Fields Describe(const Mlp& mlp) {
  return {{"intermediate_size", mlp.width}, {"mlp_bias", mlp.bias}};
}

Fields Describe(const Moe& moe) {
  constexpr std::array kScorings = {"softmax", "sigmoid", "sqrtsoftplus"};
  const RoutingRule& rule = moe.rule;
  Fields fields = {{"num_experts", moe.experts},
                   {"num_experts_per_tok", rule.top_k},
                   {"moe_intermediate_size", moe.width},
                   {"n_shared_experts", moe.shared_width / moe.width},
                   {"scoring_func", kScorings[static_cast<int>(rule.scoring)]},
                   {"norm_topk_prob", rule.normalize},
                   {"routed_scaling_factor", AsWritten(rule.scale)}};
  if (moe.shared_width % moe.width != 0) {
    fields["shared_expert_intermediate_size"] = moe.shared_width;
  }
  if (moe.shared_gate) fields["shared_expert_gate"] = true;
  if (moe.bias) fields["moe_bias"] = true;
  if (moe.swiglu_form == SwiGluForm::kOai) fields["hidden_act"] = "swigluoai";
  if (rule.top_groups < rule.num_groups) {  // Keeping every group is having none.
    fields["n_group"] = rule.num_groups;
    fields["topk_group"] = rule.top_groups;
  }
  return fields;
}

// Merges the parts that `find` gives, where it gives one.
template <typename Find>
void MergeParts(const ModelSpec& spec, Find find, Fields& fields) {
  const auto describe = [&](const LayerSpec& layer) {
    const auto* part = std::invoke(find, layer);
    return part != nullptr ? Describe(*part) : Fields();
  };
  Merge(spec, describe, fields);
}

void DescribeRopes(const ModelSpec& spec, Fields& fields) {
  const auto ratio = [](const LayerSpec& layer) {
    const auto* mixer = layer.Find<CompressedAttention>();
    return mixer != nullptr ? mixer->ratio : 0;
  };
  if (spec.First<CompressedAttention>() != nullptr) {
    fields["compress_ratios"] = ByLayer(spec, ratio);
  }
  // Usually the layers that compress have the last table, and the others the first.
  const auto is_usual = [&](const LayerSpec& layer) {
    return layer.rope_index == (ratio(layer) > 0 ? std::ssize(spec.ropes) - 1 : 0);
  };
  if (!std::ranges::all_of(spec.layers, is_usual)) {
    fields["rope_layer_types"] =
        ByLayer(spec, [&](const LayerSpec& layer) { return spec.ropes[layer.rope_index].name; });
  }
  for (int i = 0; i < std::ssize(spec.ropes); ++i) {
    if (std::ranges::count(spec.layers, i, &LayerSpec::rope_index) == 0) continue;
    const RopeSpec& rope = spec.ropes[i];
    Fields& all = fields["rope_parameters"];
    (rope.name.empty() ? all : all[rope.name]) = Describe(rope);
  }
}

void DescribeMixers(const ModelSpec& spec, Fields& fields) {
  const auto shape = [&](const LayerSpec& layer) {
    const int rotary_dim = spec.ropes[layer.rope_index].rotary_dim();
    return std::visit([&](const auto& mixer) { return Describe(mixer, rotary_dim); }, layer.mixer);
  };
  const auto scale_of = [](const auto& mixer) {
    if constexpr (requires { mixer.scale; }) {
      return Fields{{"attention_multiplier", AsWritten(mixer.scale)}};
    }
    return Fields();
  };
  const auto scale = [&](const LayerSpec& layer) { return std::visit(scale_of, layer.mixer); };
  const auto window_of = [](const auto& mixer) {
    if constexpr (requires { mixer.window; }) return mixer.window;
    return 0;
  };
  const auto window = [&](const LayerSpec& layer) { return std::visit(window_of, layer.mixer); };
  const auto slides = [&](const LayerSpec& layer) {
    return layer.Find<Gqa>() && window(layer) > 0;
  };
  Merge(spec, shape, fields);
  if (std::ranges::any_of(spec.layers, slides)) fields["sliding_window"] = ByLayer(spec, window);
  DescribeRopes(spec, fields);
  Merge(spec, scale, fields);
  if (std::ranges::none_of(spec.layers, &LayerSpec::indexer)) return;
  fields["indexer_types"] = ByLayer(spec, [](const LayerSpec& layer) {
    if (layer.indexer() != nullptr) return "full";
    const Mla* mla = layer.Find<Mla>();
    return mla != nullptr && mla->top_k > 0 ? "shared" : "none";
  });
  MergeParts(spec, &LayerSpec::indexer, fields);
  OmitIf(true, "index_rope_interleave", fields);
}

void DescribeFfns(const ModelSpec& spec, Fields& fields) {
  fields["mlp_layer_types"] = ByLayer(spec, [](const LayerSpec& layer) {
    const Moe* moe = layer.Find<Moe>();
    if (moe == nullptr) return "dense";
    return moe->hashed ? "hash_moe" : "moe";
  });
  MergeParts(spec, &LayerSpec::Find<Mlp>, fields);
  MergeParts(spec, &LayerSpec::Find<Moe>, fields);
  const auto limit = [](const LayerSpec& layer) {
    const float value = std::visit([](const auto& ffn) { return ffn.swiglu_limit; }, layer.ffn);
    return Fields{{"swiglu_limit", value != kInfinity ? Fields(AsWritten(value)) : Fields("none")}};
  };
  Merge(spec, limit, fields);
  OmitIf("none", "swiglu_limit", fields);
}

void DescribeResidual(const ModelSpec& spec, Fields& fields) {
  fields["embedding_multiplier"] = AsWritten(spec.embedding_multiplier);
  fields["residual_multiplier"] = AsWritten(spec.residual_multiplier);
  fields["logits_scaling"] = AsWritten(spec.logits_divisor);
  const auto epsilon = [](const LayerSpec& layer) {
    return Fields{{"layer_rms_norm_eps", AsWritten(layer.norm.epsilon)}};
  };
  Merge(spec, epsilon, fields);
  OmitIf(AsWritten(spec.final_norm.epsilon), "layer_rms_norm_eps", fields);
  constexpr std::array kNormForms = {"rounds_twice", "rounds_once", "zero_centered"};
  fields["rms_norm_form"] = kNormForms[static_cast<int>(spec.final_norm.form)];
  OmitIf(kNormForms[0], "rms_norm_form", fields);
  if (!spec.hyper_connections) return;
  fields["hc_mult"] = spec.hyper_connections->streams;
  fields["hc_sinkhorn_iters"] = spec.hyper_connections->sinkhorn_rounds;
  fields["hc_eps"] = AsWritten(spec.hyper_connections->epsilon);
}

// By the flags that give the plan.
void DescribeRounding(const ModelSpec& spec, const RoundingPlan& plan, Fields& fields) {
  fields["dtype"] = DTypeName(plan.activations);
  if (plan.activations == DType::kF32) return;  // There is no rounding for a flag to move.
  if (spec.First<Moe>() != nullptr) {
    fields["moe_gate_fp32"] = plan.router_logits == DType::kF32;
    fields["routing_weights_fp32"] = plan.routing_weights == DType::kF32;
  }
  fields["rope_fp32"] = plan.rope.fp32 && !plan.rope.downcast_table;
  if (spec.has_qk_norm()) fields["high_precision_norm"] = plan.qk_norm_high_precision;
  fields["lm_head_fp32"] = plan.logits == DType::kF32;
}

struct FieldDifference {
  std::string name;
  const Fields* first;  // null if that side has no such field, as is the next
  const Fields* second;
};

const Fields* FieldOf(const Fields& object, const std::string& key) {
  return object.contains(key) ? &object[key] : nullptr;
}

std::optional<FieldDifference> FirstDifference(const std::string& name, const Fields* first,
                                               const Fields* second) {
  if (first == nullptr || second == nullptr) return FieldDifference{name, first, second};
  if (first->is_object() && second->is_object()) {
    for (const Fields* side : {first, second}) {
      for (const auto& item : side->items()) {
        const std::string& key = item.key();
        const std::string inner = name.empty() ? key : absl::StrCat(name, ".", key);
        if (auto found = FirstDifference(inner, FieldOf(*first, key), FieldOf(*second, key))) {
          return found;
        }
      }
    }
    return std::nullopt;
  }
  if (*first == *second) return std::nullopt;
  if (first->is_array() && second->is_array() && first->size() == second->size()) {
    const auto [one, other] = std::mismatch(first->begin(), first->end(), second->begin());
    return FirstDifference(absl::StrCat(name, "[", one - first->begin(), "]"), &*one, &*other);
  }
  return FieldDifference{name, first, second};
}

absl::StatusOr<Fields> ParseNumerics(NumericsSide side) {
  // That reader limits the depth, and this one keeps the order of the keys.
  LS_RETURN_IF_ERROR(WithContext(ParseJsonObject(side.json).status(),
                                 absl::StrFormat("the numerics %s", side.place)));
  return Fields::parse(side.json);
}

}  // namespace

std::string DescribeNumerics(const ModelSpec& spec, const RoundingPlan& rounding) {
  Fields fields = {{"numerics_version", kNumericsVersion},
                   {"vocab_size", spec.vocab_size},
                   {"hidden_size", spec.hidden_size},
                   {"num_hidden_layers", spec.num_layers()},
                   {"tie_word_embeddings", spec.tied_embeddings},
                   {"rms_norm_eps", AsWritten(spec.final_norm.epsilon)}};
  DescribeMixers(spec, fields);
  DescribeFfns(spec, fields);
  DescribeResidual(spec, fields);
  DescribeRounding(spec, rounding, fields);
  return fields.dump();
}

absl::Status CompareNumerics(NumericsSide first, NumericsSide second) {
  LS_ASSIGN_OR_RETURN(const Fields one, ParseNumerics(first));
  LS_ASSIGN_OR_RETURN(const Fields other, ParseNumerics(second));
  const std::optional<FieldDifference> found = FirstDifference("", &one, &other);
  if (!found) return absl::OkStatus();
  const auto shown = [](const Fields* value) { return value ? value->dump() : "unused"; };
  return Invalid("%s is %s %s and %s %s", found->name, shown(found->first), first.place,
                 shown(found->second), second.place);
}

}  // namespace lockstep
