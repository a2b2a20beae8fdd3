#include "runtime/spec/read_mla.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/sparse_ops.h"
#include "runtime/spec/read_decoder.h"

namespace lockstep {
namespace {

// For each layer, the place among `kinds` of its entry in `list`. Entries past the last layer
// belong to multi-token prediction.
template <typename T>
std::vector<int> KindsOfLayers(const Config& json, const std::string& key,
                               const std::vector<T>& list, const std::vector<T>& kinds,
                               int layers) {
  if (std::ssize(list) < layers) json.Refuse(key, "it needs an entry for each layer");
  std::vector<int> places(layers);
  for (int i = 0; i < std::min<int>(layers, list.size()); ++i) {
    const auto kind = std::ranges::find(kinds, list[i]);
    if (kind == kinds.end()) {
      json.Refuse(key, "the supported entries are " + absl::StrJoin(kinds, ", "));
      break;
    }
    places[i] = static_cast<int>(kind - kinds.begin());
  }
  return places;
}

std::vector<int> KindsOfLayers(const Config& json, const std::string& key,
                               const std::vector<std::string>& kinds, int layers) {
  return KindsOfLayers(json, key, json.Texts(key), kinds, layers);
}

void ReadIndexer(const Config& json, int default_top_k, ModelConfig& config) {
  config.indexer = {.heads = SmallSize(json, "index_n_heads"),
                    .dim = SmallSize(json, "index_head_dim"),
                    .top_k = json.Size("index_topk", default_top_k)};
  if (config.indexer.heads > SelectArgs::kMaxHeads) {
    json.Refuse("index_n_heads", absl::StrCat("the limit is ", SelectArgs::kMaxHeads));
  }
  if (config.indexer.dim < config.rope.rotary_dim()) {
    json.Refuse("index_head_dim", "it must be at least qk_rope_head_dim");
  }
}

ModelConfig ReadLatentDecoder(const Config& json, const DecoderDefaults& defaults) {
  ModelConfig config = ReadTrunk(json, defaults);
  config.mechanism = Mechanism::kLatent;
  config.qk_norm = true;
  config.heads = SmallSize(json, "num_attention_heads");
  config.kv_heads = 1;
  config.q_rank = json.IsNull("q_lora_rank") ? 0 : SmallSize(json, "q_lora_rank");
  config.reach.assign(config.layers(), {.ratio = 1});
  config.latent = {.kv_rank = SmallSize(json, "kv_lora_rank"),
                   .plain_dim = SmallSize(json, "qk_nope_head_dim"),
                   .value_dim = SmallSize(json, "v_head_dim")};
  const int rotary_dim = SmallSize(json, "qk_rope_head_dim");
  if (rotary_dim % 2 != 0) json.Refuse("qk_rope_head_dim", "it must be even");
  config.head_dim = config.latent.plain_dim + rotary_dim;
  config.rope = ReadRopeConfig(json, rotary_dim, config.max_positions, std::nullopt);
  config.max_positions = std::max(config.max_positions, config.rope.extended_positions);
  config.attention_scale = config.rope.score_factor / std::sqrt(config.head_dim);
  if (json.Flag("attention_bias", false)) {
    json.Refuse("attention_bias", "latent attention is served without biases");
  }
  return config;
}

// 1 for a layer with an indexer of its own.
std::vector<int> ReadIndexerTypes(const Config& json, int layers) {
  constexpr const char* kPattern = "index_topk_pattern";
  if (json.Has("indexer_types") || (json.Has(kPattern) && !json.IsText(kPattern))) {
    return KindsOfLayers(json, json.Has("indexer_types") ? "indexer_types" : kPattern,
                         {"shared", "full"}, layers);
  }
  if (json.Has(kPattern)) {
    std::vector<std::string> letters;
    for (const char letter : json.Text(kPattern)) letters.emplace_back(1, letter);
    return KindsOfLayers(json, kPattern, letters, {"S", "F"}, layers);
  }
  const int period = std::max(json.Count("index_topk_freq", 1), 1);
  const int offset = json.Count("index_skip_topk_offset", 2);
  std::vector<int> full(layers);
  for (int i = 0; i < layers; ++i) full[i] = std::max(i - offset + 1, 0) % period == 0 ? 1 : 0;
  return full;
}

std::vector<Reach> ReadCompression(const Config& json, int layers) {
  constexpr const char* kSparse = "compressed_sparse_attention";
  constexpr const char* kHeavy = "heavily_compressed_attention";
  const Config rates = json.Section("compress_rates");
  const Reach kinds[] = {
      {},
      {SmallSize(json, "compress_rate_csa", SmallSize(rates, kSparse, 4)), /*indexes=*/true},
      {SmallSize(json, "compress_rate_hca", SmallSize(rates, kHeavy, 128))}};

  std::vector<int> places(layers);
  if (json.Has("layer_types")) {
    places = KindsOfLayers(json, "layer_types", {"sliding_attention", kSparse, kHeavy}, layers);
  } else if (json.Has("compress_ratios")) {
    places = KindsOfLayers<int32_t>(json, "compress_ratios", json.Counts("compress_ratios"),
                                    {0, 4, 128}, layers);
  } else {
    for (int i = 0; i < layers; ++i) places[i] = i >= 2 && i % 2 == 1 ? 1 : 2;
  }
  std::vector<Reach> reach(layers);
  for (int i = 0; i < layers; ++i) reach[i] = kinds[places[i]];
  return reach;
}

// transformers 5 saves a section for each table. The hub has one, which scales the compressed
// layers alone.
void ReadTwoRopes(const Config& json, ModelConfig& config) {
  constexpr const char* kFraction = "partial_rotary_factor";
  const double legacy = json.Has("qk_rope_head_dim")
                            ? static_cast<double>(json.Size("qk_rope_head_dim")) / config.head_dim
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
    return ReadRopeScaling(json, key, rope, base,
                           static_cast<int>(config.head_dim * std::min(share, 1.0)),
                           config.max_positions, nested ? std::nullopt : std::optional(1.0));
  };
  config.rope = read(all.Section("main"), "rope_theta", 1e4);
  RopeConfig& compressed = config.windowed.compressed_rope;
  compressed = read(nested ? all.Section("compress") : all, "compress_rope_theta", 1.6e5);
  if (compressed.rotary_dim() != config.rope.rotary_dim()) {
    json.Refuse(key, "main and compress must rotate as many channels");
  }
  config.max_positions = std::max(config.max_positions, compressed.extended_positions);
}

void ReadV4Mixture(const Config& json, ModelConfig& config) {
  config.layer_is_moe.assign(config.layers(), true);
  ReadFeedForward(json, "moe_intermediate_size", config);
  config.swiglu_limit = json.Positive("swiglu_limit", 10);
  if (json.Flag("mlp_bias", false)) json.Refuse("mlp_bias", "this family is served without");
  if (json.Text("scoring_func", "sqrtsoftplus") != "sqrtsoftplus") {
    json.Refuse("scoring_func", "only \"sqrtsoftplus\" is supported");
  }
  if (json.Count("n_shared_experts", 1) != 1) json.Refuse("n_shared_experts", "it must be 1");

  MoeConfig& moe = config.moe;
  moe.shared_width = moe.width;
  moe.rule.scoring = Scoring::kSqrtSoftplus;
  moe.rule.normalize = true;  // transformers does, whatever norm_topk_prob says
  moe.rule.scale = json.Positive("routed_scaling_factor", 1.5);
  if (json.Has("mlp_layer_types")) {
    const std::vector<int> hashed =
        KindsOfLayers(json, "mlp_layer_types", {"moe", "hash_moe"}, config.layers());
    moe.layer_is_hashed.assign(hashed.begin(), hashed.end());
  } else {
    moe.layer_is_hashed.assign(std::min(json.Count("num_hash_layers", 3), config.layers()), true);
    moe.layer_is_hashed.resize(config.layers());
  }
}

}  // namespace

ModelConfig ReadDeepseekV3(const Config& json) {
  ModelConfig config = ReadLatentDecoder(json, {.max_positions = 4096});
  config.latent.adjacent_rope = json.Flag("rope_interleave", true);
  ReadDenseFirst(json, 3, config);
  ReadSigmoidMixture(json, {.num_groups = 8, .top_groups = 4, .scale = 2.5}, config);
  return config;
}

ModelConfig ReadGlmMoeDsa(const Config& json) {
  ModelConfig config = ReadLatentDecoder(json, {.max_positions = 202752, .norm_epsilon = 1e-5});
  if (config.q_rank == 0) json.Refuse("q_lora_rank", "the indexer needs one");
  ReadIndexer(json, 2048, config);
  const std::vector<int> full = ReadIndexerTypes(json, config.layers());
  for (int i = 0; i < config.layers(); ++i) config.reach[i].indexes = full[i] == 1;
  if (full[0] == 0) json.Refuse("indexer_types", "the first layer has no selection to share");

  if (json.Has("mlp_layer_types")) {
    const std::vector<int> sparse =
        KindsOfLayers(json, "mlp_layer_types", {"dense", "sparse"}, config.layers());
    config.layer_is_moe.assign(sparse.begin(), sparse.end());
  } else {
    ReadDenseFirst(json, 3, config);
  }
  ReadSigmoidMixture(json, {.scale = 2.5}, config);
  return config;
}

ModelConfig ReadDeepseekV4(const Config& json) {
  ModelConfig config = ReadTrunk(json, {.max_positions = 1 << 20});
  config.mechanism = Mechanism::kWindowed;
  config.qk_norm = true;
  config.heads = SmallSize(json, "num_attention_heads");
  config.kv_heads = 1;
  if (json.Size("num_key_value_heads", 1) != 1) json.Refuse("num_key_value_heads", "it must be 1");
  config.head_dim = SmallSize(json, "head_dim");
  config.attention_scale = 1 / std::sqrt(config.head_dim);
  config.q_rank = SmallSize(json, "q_lora_rank");
  config.windowed = {.window = SmallSize(json, "sliding_window", 128),
                     .output_groups = SmallSize(json, "o_groups"),
                     .output_rank = SmallSize(json, "o_lora_rank")};
  if (config.q_width() % config.windowed.output_groups != 0) {
    json.Refuse("o_groups", "it must divide num_attention_heads * head_dim");
  }
  ReadTwoRopes(json, config);
  config.reach = ReadCompression(json, config.layers());
  if (std::ranges::any_of(config.reach, &Reach::indexes)) ReadIndexer(json, 512, config);

  config.streams = {.streams = json.Size("hc_mult", 4),
                    .sinkhorn_rounds = SmallSize(json, "hc_sinkhorn_iters", 20),
                    .epsilon = static_cast<float>(json.Positive("hc_eps", 1e-6))};
  if (config.streams.streams > kMaxStreams) {
    json.Refuse("hc_mult", absl::StrCat("the limit is ", kMaxStreams));
  }
  ReadV4Mixture(json, config);
  return config;
}

}  // namespace lockstep
