#include "runtime/spec/read_qwen.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "runtime/spec/read_layers.h"

namespace lockstep {
namespace {

GatedDeltaNet ReadDeltaNet(const Config& json) {
  const GatedDeltaNet net{.key_heads = SmallSize(json, "linear_num_key_heads", 16),
                          .value_heads = SmallSize(json, "linear_num_value_heads", 32),
                          .key_dim = SmallSize(json, "linear_key_head_dim", 128),
                          .value_dim = SmallSize(json, "linear_value_head_dim", 128),
                          .conv_taps = json.Size("linear_conv_kernel_dim", 4)};
  if (net.value_heads % net.key_heads != 0) {
    json.Refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  if (const std::string gate = json.Text("output_gate_type", "silu");
      gate != "silu" && gate != "swish") {
    json.Refuse("output_gate_type", "only \"silu\" is supported");
  }
  if (net.conv_taps < 2 || net.conv_taps > kMaxConvTaps) {
    json.Refuse("linear_conv_kernel_dim", absl::StrCat("it must be from 2 to ", kMaxConvTaps));
  }
  if (int64_t{net.value_heads} * net.key_dim * net.value_dim > Config::kLargestSize) {
    json.Refuse("linear_num_value_heads", "with these head sizes a layer's state is too large");
  }
  return net;
}

// 0 for linear attention, and 1 for full.
std::vector<int> ReadLayerTypes(const Config& json, const ModelSpec& spec) {
  if (json.Has("layer_types")) {
    return KindsOfLayers(json, "layer_types", {"linear_attention", "full_attention"}, spec);
  }
  std::vector<int> types(spec.layers.size());
  const int interval = json.Size("full_attention_interval", 4);
  for (int layer = interval - 1; layer < spec.num_layers(); layer += interval) types[layer] = 1;
  return types;
}

}  // namespace

void RefuseSlidingWindows(const Config& json) {
  if (json.Flag("use_sliding_window", false)) {
    json.Refuse("use_sliding_window", "sliding windows are not supported");
  }
  for (const std::string& type : json.Texts("layer_types")) {
    if (type != "full_attention") {
      json.Refuse("layer_types", "only \"full_attention\" is supported");
    }
  }
}

std::vector<int> ReadSparseLayers(const Config& json, const ModelSpec& spec) {
  std::vector<int> is_moe(spec.layers.size());
  const int step = json.Size("decoder_sparse_step", 1);
  for (int layer = step - 1; layer < spec.num_layers(); layer += step) is_moe[layer] = 1;
  for (const int layer : json.Counts("mlp_only_layers")) {
    if (layer < spec.num_layers()) is_moe[layer] = 0;
  }
  return is_moe;
}

ModelSpec ReadQwenHybrid(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 32768, .norm_form = NormForm::kZeroCentered});
  Gqa gqa =
      ReadGqa(json, {.head_dim = 256, .rotary_fraction = 0.25, .kv_heads_required = true}, spec);
  gqa.qk_norm = gqa.output_gate = true;
  if (!json.Flag("attn_output_gate", true)) {
    json.Refuse("attn_output_gate", "this family's attention always has its gate");
  }
  const LayerSpec::Mixer mixers[] = {ReadDeltaNet(json), gqa};
  const std::vector<int> types = ReadLayerTypes(json, spec);
  for (int i = 0; i < spec.num_layers(); ++i) spec.layers[i].mixer = mixers[types[i]];
  spec.names.shared_expert = "mlp.shared_expert.";
  spec.names.mtp = MtpLayout::kModule;
  return spec;
}

Moe ReadQwenHybridMoe(const Config& json) {
  Moe moe = ReadMoe(json, "num_experts", "moe_intermediate_size");
  moe.shared_key = "shared_expert_intermediate_size";
  moe.shared_width = json.Size(moe.shared_key);
  moe.shared_gate = true;
  moe.rule.normalize = true;
  return moe;
}

void NameAsLanguageModel(TensorNames& names) {
  names.renames = names.expert_renames = {{"model.", "model.language_model."}};
  names.unused = {"model.visual"};
}

}  // namespace lockstep
