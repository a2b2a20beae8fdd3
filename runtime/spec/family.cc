// Each family's config.json, mapped onto ModelConfig. Sizes must be given. Options that are left
// out take the defaults of the family's class in transformers.

#include "runtime/spec/family.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "runtime/spec/read_decoder.h"
#include "runtime/spec/read_mla.h"

namespace lockstep {
namespace {

ModelConfig ReadLlama(const Config& json) {
  ModelConfig config = ReadDecoder(json, {});
  config.dense_width = json.Size("intermediate_size");
  config.dense_bias = json.Flag("mlp_bias", false);
  return config;
}

ModelConfig ReadQwenDecoder(const Config& json, std::optional<int> head_dim) {
  ModelConfig config =
      ReadDecoder(json, {.max_positions = 32768, .head_dim = head_dim, .kv_heads_required = true});
  config.qk_norm = true;
  if (json.Flag("use_sliding_window", false)) {
    json.Refuse("use_sliding_window", "sliding windows are not supported");
  }
  for (const std::string& type : json.Texts("layer_types")) {
    if (type != "full_attention") {
      json.Refuse("layer_types", "only \"full_attention\" is supported");
    }
  }
  return config;
}

ModelConfig ReadQwen3(const Config& json) {
  ModelConfig config = ReadQwenDecoder(json, 128);
  config.dense_width = json.Size("intermediate_size");
  return config;
}

ModelConfig ReadQwen3Moe(const Config& json) {
  ModelConfig config = ReadQwenDecoder(json, std::nullopt);
  const int step = json.Size("decoder_sparse_step", 1);
  for (int layer = step - 1; layer < config.layers(); layer += step) {
    config.layer_is_moe[layer] = true;
  }
  for (const int layer : json.Counts("mlp_only_layers")) {
    if (layer < config.layers()) config.layer_is_moe[layer] = false;
  }
  ReadFeedForward(json, "moe_intermediate_size", config);
  config.moe.rule.normalize = json.Flag("norm_topk_prob", false);
  return config;
}

ModelConfig ReadGlm4Moe(const Config& json) {
  ModelConfig config = ReadDecoder(json, {.max_positions = 131072,
                                          .norm_epsilon = 1e-5,
                                          .rotary_fraction = 0.5,
                                          .kv_heads_required = true});
  config.output_bias = false;
  config.qk_norm = json.Flag("use_qk_norm", false);
  ReadDenseFirst(json, 1, config);
  ReadSigmoidMixture(json, {}, config);
  return config;
}

ModelConfig ReadGraniteMoe(const Config& json) {
  ModelConfig config = ReadDecoder(json, {});
  config.layer_is_moe.assign(config.layers(), true);
  ReadFeedForward(json, "intermediate_size", config);
  config.moe.rule.normalize = true;
  config.moe.names = {
      .router = {"block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"},
      .gate_up = {"block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"},
      .down = {"block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"},
      .per_expert = false};
  config.attention_scale = json.Positive("attention_multiplier", 1);
  config.embedding_multiplier = json.Positive("embedding_multiplier", 1);
  config.residual_multiplier = json.Positive("residual_multiplier", 1);
  config.logits_divisor = json.Positive("logits_scaling", 1);
  return config;
}

constexpr Family kFamilies[] = {
    {"qwen3_moe", "Qwen3MoeForCausalLM", ReadQwen3Moe},
    {"glm4_moe", "Glm4MoeForCausalLM", ReadGlm4Moe},
    {"glm_moe_dsa", "GlmMoeDsaForCausalLM", ReadGlmMoeDsa},
    {"deepseek_v3", "DeepseekV3ForCausalLM", ReadDeepseekV3},
    {"deepseek_v4", "DeepseekV4ForCausalLM", ReadDeepseekV4},
    {"granitemoe", "GraniteMoeForCausalLM", ReadGraniteMoe},
    {"qwen3", "Qwen3ForCausalLM", ReadQwen3},
    {"llama", "LlamaForCausalLM", ReadLlama},
};

}  // namespace

const Family* FindFamily(const Config& json) {
  const std::string model_type = json.Text("model_type");
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (family == std::end(kFamilies)) {
    const auto name = [](std::string* out, const Family& f) { out->append(f.model_type); };
    json.Refuse("model_type", "the supported ones are " + absl::StrJoin(kFamilies, ", ", name));
    return nullptr;
  }
  const std::vector<std::string> architectures = json.Texts("architectures");
  if (!architectures.empty() && std::ranges::count(architectures, family->architecture) == 0) {
    json.Refuse("architectures", absl::StrCat(model_type, " is served as ", family->architecture));
    return nullptr;
  }
  return family;
}

}  // namespace lockstep
