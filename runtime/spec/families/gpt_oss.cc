// gpt-oss: sliding and full GQA with sinks, and experts with biases and a SwiGLU of their own.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::gpt_oss {
namespace {

constexpr float kSwiGluLimit = 7;

void ReadMixers(const Config& json, ModelSpec& spec) {
  // transformers would fill in the releases' YaRN, and other engines would scale nothing.
  if (json.Section("rope_parameters").empty() && json.Section("rope_scaling").empty()) {
    json.Refuse("rope_parameters", "give it or rope_scaling, with a rope_type");
  }
  Gqa gqa = ReadGqa(json, {.head_dim = 64, .kv_heads_required = true, .rope_theta = 1.5e5}, spec);
  gqa.qkv_bias = gqa.output_bias = json.Flag("attention_bias", true);
  gqa.sinks = true;
  std::vector<int> is_full(spec.layers.size());
  for (int i = 0; i < spec.num_layers(); ++i) is_full[i] = i % 2;
  if (json.Has("layer_types")) {
    is_full = KindsOfLayers(json, "layer_types", {"sliding_attention", "full_attention"}, spec);
  }
  if (json.IsNull("sliding_window") && std::ranges::count(is_full, 0) > 0) {
    json.Refuse("sliding_window", "the sliding_attention layers need one");
  }
  for (int i = 0; i < spec.num_layers(); ++i) {
    gqa.window = is_full[i] != 0 ? 0 : SmallSize(json, "sliding_window", 128);
    spec.layers[i].mixer = gqa;
  }
}

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(
      json, {.max_positions = 1 << 17, .norm_epsilon = 1e-5, .norm_form = NormForm::kRoundsOnce});
  ReadMixers(json, spec);
  Moe moe = ReadMoe(json, "num_local_experts", "intermediate_size");
  moe.rule.normalize = moe.bias = true;
  moe.swiglu_form = SwiGluForm::kOai;
  moe.swiglu_limit = kSwiGluLimit;
  if (json.Positive("swiglu_limit", kSwiGluLimit) != kSwiGluLimit) {
    json.Refuse("swiglu_limit", "it must be 7, which transformers uses whatever it says");
  }
  SetFfns(moe, spec);
  spec.names = {.router = {"mlp.router.weight"}, .per_expert = false, .transposed_experts = true};
  return spec;
}

}  // namespace

extern const Family kFamily = {"GptOssForCausalLM", Read, {}};

}  // namespace lockstep::families::gpt_oss
