#include "runtime/spec/read_decoder.h"

#include <cmath>

#include "absl/strings/str_cat.h"

namespace lockstep {

int SmallSize(const Config& json, const std::string& key, std::optional<int> fallback) {
  constexpr int kLimit = 4096;
  const int size = json.Size(key, fallback);
  if (size > kLimit) json.Refuse(key, absl::StrCat("the limit is ", kLimit));
  return std::min(size, kLimit);
}

ModelConfig ReadTrunk(const Config& json, const DecoderDefaults& defaults) {
  ModelConfig config;
  config.vocab_size = json.Size("vocab_size");
  config.hidden_size = json.Size("hidden_size");
  config.layer_is_moe.resize(SmallSize(json, "num_hidden_layers"));
  config.norm_epsilon = json.Positive("rms_norm_eps", defaults.norm_epsilon);
  config.tied_embeddings = json.Flag("tie_word_embeddings", false);
  config.max_positions = json.Size("max_position_embeddings", defaults.max_positions);
  return config;
}

ModelConfig ReadDecoder(const Config& json, const DecoderDefaults& defaults) {
  ModelConfig config = ReadTrunk(json, defaults);
  config.heads = json.Size("num_attention_heads");
  config.kv_heads = defaults.kv_heads_required ? json.Size("num_key_value_heads")
                                               : json.Size("num_key_value_heads", config.heads);
  config.head_dim =
      SmallSize(json, "head_dim", defaults.head_dim.value_or(config.hidden_size / config.heads));
  if (int64_t{config.heads} * config.head_dim > Config::kLargestSize) {
    json.Refuse("num_attention_heads", "times head_dim it is too large");
  }
  config.attention_scale = 1 / std::sqrt(config.head_dim);
  config.qkv_bias = config.output_bias = json.Flag("attention_bias", false);

  config.rope =
      ReadRopeConfig(json, config.head_dim, config.max_positions, defaults.rotary_fraction);
  config.max_positions = std::max(config.max_positions, config.rope.extended_positions);
  return config;
}

void ReadDenseFirst(const Config& json, int fallback, ModelConfig& config) {
  const int dense = std::min(json.Count("first_k_dense_replace", fallback), config.layers());
  std::fill(config.layer_is_moe.begin() + dense, config.layer_is_moe.end(), true);
}

void ReadFeedForward(const Config& json, const std::string& expert_width_key, ModelConfig& config) {
  if (config.moe_layers() < config.layers()) config.dense_width = json.Size("intermediate_size");
  if (config.moe_layers() == 0) return;
  MoeConfig& moe = config.moe;
  moe.experts_key = json.Spelling({"num_experts", "num_local_experts", "n_routed_experts"});
  moe.experts = json.Size(moe.experts_key);
  moe.width_key = expert_width_key;
  moe.width = json.Size(moe.width_key);
  moe.rule.top_k = json.Size("num_experts_per_tok");
}

void ReadSigmoidMixture(const Config& json, const RoutingRule& defaults, ModelConfig& config) {
  ReadFeedForward(json, "moe_intermediate_size", config);
  if (config.moe_layers() == 0) return;

  MoeConfig& moe = config.moe;
  moe.router_is_fp32 = true;
  const int64_t shared_width = int64_t{moe.width} * json.Count("n_shared_experts", 1);
  if (shared_width > Config::kLargestSize) json.Refuse("n_shared_experts", "that is too many");
  moe.shared_width = static_cast<int>(shared_width);

  RoutingRule& rule = moe.rule;
  rule.scoring = Scoring::kSigmoid;
  rule.normalize = json.Flag("norm_topk_prob", true);
  rule.scale = json.Positive("routed_scaling_factor", defaults.scale);
  rule.num_groups = json.Size("n_group", defaults.num_groups);
  rule.top_groups = json.Size("topk_group", defaults.top_groups);
  const int group_size = moe.experts / rule.num_groups;
  if (moe.experts % rule.num_groups != 0 || group_size < 2) {
    json.Refuse("n_group", "it must divide the experts into groups of two or more");
  } else if (rule.top_groups > rule.num_groups) {
    json.Refuse("topk_group", "it must not exceed n_group");
  } else if (rule.top_k > rule.top_groups * group_size) {
    json.Refuse("num_experts_per_tok", absl::StrCat("the kept groups hold only ",
                                                    rule.top_groups * group_size, " experts"));
  }
}

}  // namespace lockstep
