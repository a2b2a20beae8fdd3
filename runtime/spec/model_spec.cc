#include "runtime/spec/model_spec.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "runtime/spec/family.h"

namespace lockstep {
namespace {

void RefuseWhatNoFamilySupports(const Config& json) {
  const std::string activation = json.Text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    json.Refuse("hidden_act", "only \"silu\" is supported");
  }
}

void CheckConsistency(const Config& json, const ModelConfig& config) {
  if (config.vocab_size > kMaxVocabulary) {
    json.Refuse("vocab_size", absl::StrCat("the limit is ", kMaxVocabulary));
  }
  if (config.heads % config.kv_heads != 0) {
    json.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  if (config.moe.experts > kMaxExperts) {
    json.Refuse(config.moe.experts_key, absl::StrCat("the limit is ", kMaxExperts, " a layer"));
  }
  if (config.moe_layers() > 0 && config.moe.rule.top_k > config.moe.experts) {
    json.Refuse("num_experts_per_tok",
                absl::StrCat("there are only ", config.moe.experts, " experts"));
  }
  if (config.quantization.experts.encoding == Encoding::kE2m1 &&
      (config.hidden_size % kMxBlock != 0 || config.moe.width % kMxBlock != 0)) {
    json.Refuse("expert_dtype", absl::StrCat("MXFP4 needs hidden_size and ", config.moe.width_key,
                                             " to be multiples of ", kMxBlock));
  }
  // In a double, where absurd sizes cannot wrap around to plausible ones.
  constexpr double kMostParameters = 1e13;
  const double widths = 4.0 * config.heads * (config.head_dim + config.latent.value_dim) +
                        3.0 * config.dense_width + 3.0 * config.moe.shared_width +
                        3.0 * config.moe.experts * config.moe.width;
  const double parameters = widths * config.hidden_size * config.layers();
  if (parameters > kMostParameters ||
      static_cast<double>(config.moe.experts) * config.layers() > 1e6) {
    json.Refuse("num_hidden_layers",
                "with these sizes the model passes the limit of 10^13 "
                "parameters or 10^6 experts");
  }
}

absl::Status AddEosTokens(const Config& json, ModelConfig& config) {
  for (const int32_t id : json.Counts("eos_token_id")) {
    // An id beyond the vocabulary is never sampled. Small test models often keep one.
    if (id < config.vocab_size && std::ranges::count(config.eos_token_ids, id) == 0) {
      config.eos_token_ids.push_back(id);
    }
  }
  return json.status();
}

}  // namespace

int ModelConfig::lookback() const {
  if (mechanism != Mechanism::kWindowed) return 0;
  int tokens = windowed.window;
  for (const Reach& layer : reach) tokens = std::max(tokens, layer.ratio * (layer.indexes ? 2 : 1));
  return std::max(tokens - 1, 1);
}

absl::StatusOr<ModelConfig> MapModelConfig(const Config& json) {
  const Family* family = FindFamily(json);
  RefuseWhatNoFamilySupports(json);
  LS_RETURN_IF_ERROR(json.status());

  ModelConfig config = family->read(json);
  config.model_type = family->model_type;
  config.quantization = ReadQuantizationConfig(json);
  config.prediction_layers =
      json.Count(json.Spelling({"num_nextn_predict_layers", "num_mtp_layers"}), 0);
  LS_RETURN_IF_ERROR(json.status());
  CheckConsistency(json, config);
  LS_RETURN_IF_ERROR(AddEosTokens(json, config));
  return config;
}

absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder) {
  LS_ASSIGN_OR_RETURN(const Config json, Config::Read(folder / "config.json"));
  LS_ASSIGN_OR_RETURN(ModelConfig config, MapModelConfig(json));
  // A broken link is an error, or samples would silently run past the tokens that end them.
  if (const auto path = folder / "generation_config.json"; exists(symlink_status(path))) {
    LS_ASSIGN_OR_RETURN(const Config generation, Config::Read(path));
    LS_RETURN_IF_ERROR(AddEosTokens(generation, config));
  }
  return config;
}

absl::Status CheckShapes(const ModelConfig& config, const Backend& backend) {
  const ShapeLimits limits = backend.device().Limits();
  struct Width {
    std::string key;
    int size;
    int most = INT_MAX;
  };
  std::vector<Width> widths = {{"hidden_size", config.hidden_size},
                               {"intermediate_size", config.dense_width},
                               {config.moe.width_key, config.moe.width},
                               {"q_lora_rank", config.q_rank},
                               {"index_n_heads", config.indexer.heads},
                               {"index_head_dim", config.indexer.dim, limits.max_index_dim},
                               {"o_lora_rank", config.windowed.output_rank}};
  if (config.mechanism == Mechanism::kLatent) {
    widths.insert(widths.end(),
                  {{"kv_lora_rank", config.latent.kv_rank, limits.max_value_dim},
                   {"qk_nope_head_dim", config.latent.plain_dim},
                   {"v_head_dim", config.latent.value_dim},
                   {"kv_lora_rank + qk_rope_head_dim", config.latent_width(), limits.max_key_dim}});
  } else if (config.mechanism == Mechanism::kWindowed) {
    widths.insert(widths.end(), {{"head_dim", config.head_dim, limits.max_value_dim},
                                 {"num_attention_heads * head_dim / o_groups",
                                  config.q_width() / config.windowed.output_groups}});
  }
  for (const auto& [key, size, most] : widths) {
    if (size % limits.width_multiple == 0 && size <= most) continue;
    return Invalid("config.json: %s is %d; %s needs %s %d (--device cpu takes any)", key, size,
                   backend.device().Description(), size > most ? "at most" : "a multiple of",
                   size > most ? most : limits.width_multiple);
  }
  if (config.mechanism == Mechanism::kGrouped && !limits.head_dims.empty() &&
      std::ranges::count(limits.head_dims, config.head_dim) == 0) {
    return Invalid("config.json: head_dim is %d; %s needs one of %s (--device cpu takes any)",
                   config.head_dim, backend.device().Description(),
                   absl::StrJoin(limits.head_dims, ", "));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
