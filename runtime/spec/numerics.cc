#include "runtime/spec/numerics.h"

#include <array>
#include <charconv>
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
Fields ByLayer(const ModelConfig& config, OfLayer of_layer) {
  Fields values = Fields::array();
  for (int layer = 0; layer < config.layers(); ++layer) values.push_back(of_layer(layer));
  return values;
}

Fields DescribeRope(const RopeConfig& rope) {
  Fields fields = {{"rope_type", rope.type}};
  for (const auto& [key, value] : rope.parameters) fields[key] = value;
  if (rope.table_factor != 1) fields["attention_factor"] = AsWritten(rope.table_factor);
  return fields;
}

void DescribeGqa(const ModelConfig& config, Fields& fields) {
  fields["num_key_value_heads"] = config.kv_heads;
  fields["head_dim"] = config.head_dim;
  fields["attention_bias"] = config.qkv_bias;
  fields["o_proj_bias"] = config.output_bias;
  fields["use_qk_norm"] = config.qk_norm;
  fields["rotary_dim"] = config.rope.rotary_dim();
  fields["rope_parameters"] = DescribeRope(config.rope);
}

void DescribeMla(const ModelConfig& config, Fields& fields) {
  fields["q_lora_rank"] = config.q_rank;
  fields["kv_lora_rank"] = config.latent.kv_rank;
  fields["qk_nope_head_dim"] = config.latent.plain_dim;
  fields["qk_rope_head_dim"] = config.rope.rotary_dim();
  fields["v_head_dim"] = config.latent.value_dim;
  fields["rope_interleave"] = config.latent.adjacent_rope;
  fields["rope_parameters"] = DescribeRope(config.rope);
}

void DescribeCompressedAttention(const ModelConfig& config, Fields& fields) {
  fields["head_dim"] = config.head_dim;
  fields["qk_rope_head_dim"] = config.rope.rotary_dim();
  fields["q_lora_rank"] = config.q_rank;
  fields["o_groups"] = config.windowed.output_groups;
  fields["o_lora_rank"] = config.windowed.output_rank;
  fields["sliding_window"] = config.windowed.window;
  fields["compress_ratios"] = ByLayer(config, [&](int i) { return config.reach[i].ratio; });
  const auto sliding = std::ranges::count(config.reach, 0, &Reach::ratio);
  if (sliding > 0) fields["rope_parameters"]["main"] = DescribeRope(config.rope);
  if (sliding < config.layers()) {
    fields["rope_parameters"]["compress"] = DescribeRope(config.windowed.compressed_rope);
  }
}

void DescribeAttention(const ModelConfig& config, Fields& fields) {
  constexpr std::array kTypes = {"gqa", "mla", "compressed"};
  constexpr std::array kDescribers = {DescribeGqa, DescribeMla, DescribeCompressedAttention};
  const int type = static_cast<int>(config.mechanism);
  fields["attention_type"] = kTypes[type];
  fields["num_attention_heads"] = config.heads;
  kDescribers[type](config, fields);
  fields["attention_multiplier"] = AsWritten(config.attention_scale);

  if (std::ranges::none_of(config.reach, &Reach::indexes)) return;
  const char* without = config.mechanism == Mechanism::kLatent ? "shared" : "none";
  fields["indexer_types"] =
      ByLayer(config, [&](int i) { return config.reach[i].indexes ? "full" : without; });
  fields["index_n_heads"] = config.indexer.heads;
  fields["index_head_dim"] = config.indexer.dim;
  fields["index_topk"] = config.indexer.top_k;
}

void DescribeMoe(const MoeConfig& moe, Fields& fields) {
  constexpr std::array kScorings = {"softmax", "sigmoid", "sqrtsoftplus"};
  const RoutingRule& rule = moe.rule;
  fields["num_experts"] = moe.experts;
  fields["num_experts_per_tok"] = rule.top_k;
  fields["moe_intermediate_size"] = moe.width;
  fields["n_shared_experts"] = moe.shared_width / moe.width;
  fields["scoring_func"] = kScorings[static_cast<int>(rule.scoring)];
  fields["norm_topk_prob"] = rule.normalize;
  fields["routed_scaling_factor"] = AsWritten(rule.scale);
  if (rule.top_groups < rule.num_groups) {  // Keeping every group is having none.
    fields["n_group"] = rule.num_groups;
    fields["topk_group"] = rule.top_groups;
  }
}

void DescribeMlps(const ModelConfig& config, Fields& fields) {
  const std::vector<bool>& hashed = config.moe.layer_is_hashed;
  fields["mlp_layer_types"] = ByLayer(config, [&](int i) {
    if (!config.layer_is_moe[i]) return "dense";
    return !hashed.empty() && hashed[i] ? "hash_moe" : "moe";
  });
  if (config.moe_layers() < config.layers()) {
    fields["intermediate_size"] = config.dense_width;
    fields["mlp_bias"] = config.dense_bias;
  }
  if (config.moe_layers() > 0) DescribeMoe(config.moe, fields);
  if (config.swiglu_limit != kInfinity) fields["swiglu_limit"] = AsWritten(config.swiglu_limit);
}

void DescribeResidual(const ModelConfig& config, Fields& fields) {
  fields["embedding_multiplier"] = AsWritten(config.embedding_multiplier);
  fields["residual_multiplier"] = AsWritten(config.residual_multiplier);
  fields["logits_scaling"] = AsWritten(config.logits_divisor);
  if (config.streams.streams == 0) return;
  fields["hc_mult"] = config.streams.streams;
  fields["hc_sinkhorn_iters"] = config.streams.sinkhorn_rounds;
  fields["hc_eps"] = AsWritten(config.streams.epsilon);
}

void DescribeRounding(const ModelConfig& config, Precision precision, Fields& fields) {
  fields["dtype"] = precision.dtype_name();
  if (precision.dtype == DType::kF32) return;  // There is no rounding for a switch to move.
  if (config.moe_layers() > 0) {
    fields["moe_gate_fp32"] = precision.moe_gate_fp32;
    fields["routing_weights_fp32"] = precision.moe_gate_fp32 || config.moe.router_is_fp32;
  }
  fields["rope_fp32"] = precision.rope_fp32;
  if (config.qk_norm) fields["high_precision_norm"] = precision.high_precision_norm;
  fields["lm_head_fp32"] = precision.lm_head_fp32;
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

std::string DescribeNumerics(const ModelConfig& config, Precision precision) {
  Fields fields = {{"numerics_version", kNumericsVersion},
                   {"vocab_size", config.vocab_size},
                   {"hidden_size", config.hidden_size},
                   {"num_hidden_layers", config.layers()},
                   {"tie_word_embeddings", config.tied_embeddings},
                   {"rms_norm_eps", AsWritten(config.norm_epsilon)}};
  DescribeAttention(config, fields);
  DescribeMlps(config, fields);
  DescribeResidual(config, fields);
  DescribeRounding(config, precision, fields);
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
