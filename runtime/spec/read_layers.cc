#include "runtime/spec/read_layers.h"

#include <cmath>

#include "absl/strings/str_cat.h"

namespace lockstep {

int SmallSize(const Config& json, const std::string& key, std::optional<int> fallback) {
  constexpr int kLimit = 4096;
  const int size = json.Size(key, fallback);
  if (size > kLimit) json.Refuse(key, absl::StrCat("the limit is ", kLimit));
  return std::min(size, kLimit);
}

std::vector<int> KindsOfLayers(const Config& json, const std::string& key,
                               const std::vector<std::string>& kinds, const ModelSpec& spec) {
  return KindsOfLayers(json, key, json.Texts(key), kinds, spec);
}

ModelSpec ReadTrunk(const Config& json, const TrunkDefaults& defaults) {
  ModelSpec spec;
  spec.vocab_size = json.Size("vocab_size");
  spec.hidden_size = json.Size("hidden_size");
  const int layers = SmallSize(json, "num_hidden_layers");
  spec.final_norm.epsilon = json.Positive("rms_norm_eps", defaults.norm_epsilon);
  spec.final_norm.form = defaults.norm_form;
  spec.layers.assign(layers, {.norm = spec.final_norm});
  spec.tied_embeddings = json.Flag("tie_word_embeddings", false);
  spec.max_positions = json.Size("max_position_embeddings", defaults.max_positions);
  return spec;
}

void AddRope(RopeSpec rope, ModelSpec& spec) {
  spec.max_positions = std::max(spec.max_positions, rope.extended_positions);
  spec.ropes.push_back(std::move(rope));
}

void SetMixers(const LayerSpec::Mixer& mixer, ModelSpec& spec) {
  for (LayerSpec& layer : spec.layers) layer.mixer = mixer;
}

Gqa ReadGqa(const Config& json, const GqaDefaults& defaults, ModelSpec& spec) {
  Gqa gqa{.heads = json.Size("num_attention_heads")};
  gqa.kv_heads = defaults.kv_heads_required ? json.Size("num_key_value_heads")
                                            : json.Size("num_key_value_heads", gqa.heads);
  gqa.head_dim =
      SmallSize(json, "head_dim", defaults.head_dim.value_or(spec.hidden_size / gqa.heads));
  if (int64_t{gqa.heads} * gqa.head_dim > Config::kLargestSize) {
    json.Refuse("num_attention_heads", "times head_dim it is too large");
  }
  gqa.scale = 1 / std::sqrt(gqa.head_dim);
  gqa.qkv_bias = gqa.output_bias = json.Flag("attention_bias", false);
  AddRope(ReadRope(json, gqa.head_dim, spec.max_positions, defaults.rotary_fraction,
                   defaults.rope_theta),
          spec);
  if (gqa.heads % gqa.kv_heads != 0) {
    json.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  return gqa;
}

Mla ReadMla(const Config& json, ModelSpec& spec) {
  Mla mla{.heads = SmallSize(json, "num_attention_heads"),
          .q_lora_rank = json.IsNull("q_lora_rank") ? 0 : SmallSize(json, "q_lora_rank"),
          .kv_lora_rank = SmallSize(json, "kv_lora_rank"),
          .qk_nope_head_dim = SmallSize(json, "qk_nope_head_dim"),
          .qk_rope_head_dim = SmallSize(json, "qk_rope_head_dim"),
          .v_head_dim = SmallSize(json, "v_head_dim")};
  if (mla.qk_rope_head_dim % 2 != 0) json.Refuse("qk_rope_head_dim", "it must be even");
  AddRope(ReadRope(json, mla.qk_rope_head_dim, spec.max_positions, std::nullopt), spec);
  mla.scale = spec.ropes.back().score_factor / std::sqrt(mla.qk_head_dim());
  if (json.Flag("attention_bias", false)) {
    json.Refuse("attention_bias", "MLA is served without biases");
  }
  return mla;
}

IndexerSpec ReadIndexer(const Config& json, int default_top_k, int rotary_dim) {
  const IndexerSpec indexer{.heads = SmallSize(json, "index_n_heads"),
                            .dim = SmallSize(json, "index_head_dim"),
                            .top_k = json.Size("index_topk", default_top_k)};
  if (indexer.heads > SelectArgs::kMaxHeads) {
    json.Refuse("index_n_heads", absl::StrCat("the limit is ", SelectArgs::kMaxHeads));
  }
  if (indexer.dim < rotary_dim) {
    json.Refuse("index_head_dim", "it must be at least qk_rope_head_dim");
  }
  return indexer;
}

IndexerSpec& ReadDsa(const Config& json, Mla& mla) {
  if (mla.q_lora_rank == 0) json.Refuse("q_lora_rank", "the indexer needs one");
  IndexerSpec& indexer = mla.indexer.emplace(ReadIndexer(json, 2048, mla.qk_rope_head_dim));
  mla.top_k = indexer.top_k;
  return indexer;
}

Mlp ReadMlp(const Config& json) { return {.width = json.Size("intermediate_size")}; }

Moe ReadMoe(const Config& json, const std::string& experts_key, const std::string& width_key) {
  Moe moe{.experts_key =
              json.Spelling({experts_key, "num_experts", "num_local_experts", "n_routed_experts"}),
          .width_key = width_key,
          .shared_key = width_key + " * n_shared_experts"};
  moe.experts = json.Size(moe.experts_key);
  moe.width = json.Size(width_key);
  moe.rule.top_k = json.Size("num_experts_per_tok");
  return moe;
}

Moe ReadSigmoidMoe(const Config& json, const RoutingRule& defaults) {
  Moe moe = ReadMoe(json, "n_routed_experts", "moe_intermediate_size");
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
  return moe;
}

std::vector<int> MoeLayersFrom(int first, const ModelSpec& spec) {
  std::vector<int> is_moe(std::min(first, spec.num_layers()), 0);
  is_moe.resize(spec.layers.size(), 1);
  return is_moe;
}

std::vector<int> ReadMlpLayerTypes(const Config& json, const ModelSpec& spec) {
  return KindsOfLayers(json, "mlp_layer_types", {"dense", "sparse"}, spec);
}

std::vector<int> ReadMoeLayers(const Config& json, int default_dense, const ModelSpec& spec) {
  return json.Has("mlp_layer_types")
             ? ReadMlpLayerTypes(json, spec)
             : MoeLayersFrom(json.Count("first_k_dense_replace", default_dense), spec);
}

void ReadFfns(const Config& json, const std::vector<int>& is_moe,
              const std::function<Moe()>& read_moe, ModelSpec& spec) {
  LayerSpec::Ffn ffns[2];
  if (std::ranges::count(is_moe, 0) > 0) ffns[0] = ReadMlp(json);
  if (std::ranges::count(is_moe, 1) > 0) ffns[1] = read_moe();
  for (int i = 0; i < spec.num_layers(); ++i) spec.layers[i].ffn = ffns[is_moe[i]];
}

void SetFfns(const LayerSpec::Ffn& ffn, ModelSpec& spec) {
  for (LayerSpec& layer : spec.layers) layer.ffn = ffn;
}

}  // namespace lockstep
