// DeepSeek-V4: compressed attention (CSA and HCA), hyper-connections, and hashed routing.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::deepseek_v4 {
namespace {

// transformers 5 saves a section for each table. The hub has one, which scales the compressed
// layers alone.
void ReadRopes(const Config& json, int head_dim, ModelSpec& spec) {
  constexpr const char* kFraction = "partial_rotary_factor";
  const double legacy = json.Has("qk_rope_head_dim")
                            ? static_cast<double>(json.Size("qk_rope_head_dim")) / head_dim
                            : 0.125;
  const double fraction = json.Positive(kFraction, legacy);
  const std::string key = json.Section("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const Config all = json.Section(key);
  const bool nested = all.Has("main") && all.Has("compress");
  const auto read = [&](const Config& rope, const char* base_key, double default_base) {
    const Config& holder = nested ? rope : json;
    const std::string name = nested ? "rope_theta" : base_key;
    const double base = nested ? rope.Positive(name) : json.Positive(name, default_base);
    if (base <= 1) holder.Refuse(name, "it must exceed 1");
    const double share = holder.Positive(kFraction, fraction);
    if (share > 1) holder.Refuse(kFraction, "no more than the whole head can rotate");
    return ReadRopeScaling(json, key, rope, base, static_cast<int>(head_dim * std::min(share, 1.0)),
                           spec.max_positions, nested ? std::nullopt : std::optional(1.0));
  };
  spec.ropes = {read(all.Section("main"), "rope_theta", 1e4)};
  AddRope(read(nested ? all.Section("compress") : all, "compress_rope_theta", 1.6e5), spec);
  spec.ropes[0].name = "main";
  spec.ropes[1].name = "compress";
  if (spec.ropes[0].rotary_dim() != spec.ropes[1].rotary_dim()) {
    json.Refuse(key, "main and compress must rotate as many channels");
  }
}

constexpr const char* kCsa = "compressed_sparse_attention";
constexpr const char* kHca = "heavily_compressed_attention";

// 0 for a layer with a window alone, 1 for CSA and 2 for HCA.
std::vector<int> ReadLayerTypes(const Config& json, const ModelSpec& spec) {
  if (json.Has("layer_types")) {
    return KindsOfLayers(json, "layer_types", {"sliding_attention", kCsa, kHca}, spec);
  }
  if (json.Has("compress_ratios")) {
    return KindsOfLayers<int32_t>(json, "compress_ratios", json.Counts("compress_ratios"),
                                  {0, 4, 128}, spec);
  }
  std::vector<int> types(spec.layers.size());
  for (int i = 0; i < spec.num_layers(); ++i) types[i] = i >= 2 && i % 2 == 1 ? 1 : 2;
  return types;
}

void ReadMixers(const Config& json, ModelSpec& spec) {
  if (json.Size("num_key_value_heads", 1) != 1) json.Refuse("num_key_value_heads", "it must be 1");
  CompressedAttention sliding{.heads = SmallSize(json, "num_attention_heads"),
                              .head_dim = SmallSize(json, "head_dim"),
                              .q_lora_rank = SmallSize(json, "q_lora_rank"),
                              .window = SmallSize(json, "sliding_window", 128),
                              .output_groups = SmallSize(json, "o_groups"),
                              .output_rank = SmallSize(json, "o_lora_rank")};
  sliding.scale = 1 / std::sqrt(sliding.head_dim);
  if (sliding.heads * sliding.head_dim % sliding.output_groups != 0) {
    json.Refuse("o_groups", "it must divide num_attention_heads * head_dim");
  }
  ReadRopes(json, sliding.head_dim, spec);

  CompressedAttention mixers[] = {sliding, sliding, sliding};
  const Config rates = json.Section("compress_rates");
  mixers[1].ratio = SmallSize(json, "compress_rate_csa", SmallSize(rates, kCsa, 4));
  mixers[2].ratio = SmallSize(json, "compress_rate_hca", SmallSize(rates, kHca, 128));
  const std::vector<int> types = ReadLayerTypes(json, spec);
  if (std::ranges::count(types, 1) > 0) {
    mixers[1].indexer = ReadIndexer(json, 512, spec.ropes[0].rotary_dim());
  }
  for (int i = 0; i < spec.num_layers(); ++i) {
    spec.layers[i].mixer = mixers[types[i]];
    spec.layers[i].rope_index = types[i] == 0 ? 0 : 1;
  }
}

void ReadMoes(const Config& json, ModelSpec& spec) {
  Moe moe = ReadMoe(json, "n_routed_experts", "moe_intermediate_size");
  moe.swiglu_limit = json.Positive("swiglu_limit", 10);
  if (json.Flag("mlp_bias", false)) json.Refuse("mlp_bias", "this family is served without");
  if (json.Text("scoring_func", "sqrtsoftplus") != "sqrtsoftplus") {
    json.Refuse("scoring_func", "only \"sqrtsoftplus\" is supported");
  }
  if (json.Count("n_shared_experts", 1) != 1) json.Refuse("n_shared_experts", "it must be 1");
  moe.shared_width = moe.width;
  moe.rule.scoring = Scoring::kSqrtSoftplus;
  moe.rule.normalize = true;  // transformers does, whatever norm_topk_prob says
  moe.rule.scale = json.Positive("routed_scaling_factor", 1.5);
  const std::vector<int> learned =
      json.Has("mlp_layer_types")
          ? KindsOfLayers(json, "mlp_layer_types", {"hash_moe", "moe"}, spec)
          : MoeLayersFrom(json.Count("num_hash_layers", 3), spec);
  for (int i = 0; i < spec.num_layers(); ++i) {
    moe.hashed = learned[i] == 0;
    spec.layers[i].ffn = moe;
  }
}

TensorNames Names() {
  return {.renames = {{"model.", ""},
                      {"embed_tokens", "embed"},
                      {"lm_head", "head"},
                      {"hc_head.hc_", "hc_head_"},
                      {"attn_hc.", "hc_attn_"},
                      {"ffn_hc.", "hc_ffn_"},
                      {"input_layernorm", "attn_norm"},
                      {"post_attention_layernorm", "ffn_norm"},
                      {"self_attn.", "attn."},
                      {"mlp.", "ffn."},
                      {"e_score_correction_bias", "bias"},
                      {"sinks", "attn_sink"},
                      {"q_a_proj", "wq_a"},
                      {"q_a_norm", "q_norm"},
                      {"q_b_proj", "wq_b"},
                      {"o_a_proj", "wo_a"},
                      {"o_b_proj", "wo_b"},
                      {"kv_proj", "wkv"},
                      {"gate_proj", "wgate"},
                      {"position_bias", "ape"},
                      {"compressor.kv_norm", "compressor.norm"},
                      {"compressor.indexer.", "indexer.compressor."},
                      {"compressor.indexer.kv_norm", "indexer.compressor.norm"},
                      {"compressor.indexer.q_b_proj", "indexer.wq_b"},
                      {"compressor.indexer.scorer.", "indexer."}},
          .expert_renames = {{"model.", ""},
                             {"mlp.", "ffn."},
                             {"gate_proj.", "w1."},
                             {"down_proj.", "w2."},
                             {"up_proj.", "w3."}},
          .saved_renames = {{".kv_norm.", ".norm."}}};
}

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 1 << 20});
  ReadMixers(json, spec);
  const HyperConnectionRule rule{.streams = json.Size("hc_mult", 4),
                                 .sinkhorn_rounds = SmallSize(json, "hc_sinkhorn_iters", 20),
                                 .epsilon = static_cast<float>(json.Positive("hc_eps", 1e-6))};
  if (rule.streams > kMaxStreams) {
    json.Refuse("hc_mult", absl::StrCat("the limit is ", kMaxStreams));
  }
  spec.hyper_connections = rule;
  ReadMoes(json, spec);
  spec.names = Names();
  return spec;
}

}  // namespace

extern const Family kFamily = {"DeepseekV4ForCausalLM", Read, kGenericTokenizer};

}  // namespace lockstep::families::deepseek_v4
