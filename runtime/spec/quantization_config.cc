#include "runtime/spec/quantization_config.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

constexpr const char* kNoActivations = "activations are not quantised, so they can have no scales";

constexpr Quantization kMxfp4{Encoding::kE2m1, 1, kMxBlock};

// An absent key means the first choice.
std::string OneOf(const Config& json, const std::string& key,
                  const std::vector<std::string>& choices) {
  std::string text = json.Text(key, choices.front());
  if (std::ranges::count(choices, text) == 0) {
    json.Refuse(key, "the supported ones are " + absl::StrJoin(choices, ", "));
  }
  return text;
}

Quantization Blocks(const Config& json, const std::string& key) {
  const std::vector<int32_t> sizes = json.Counts(key);
  if (sizes.size() == 2 && sizes[0] > 0 && sizes[1] > 0) {
    return {Encoding::kE4m3, sizes[0], sizes[1]};
  }
  json.Refuse(key, "expected the rows and the columns of a block");
  return {};
}

void ReadPlainModules(const Config& json, QuantizationConfig& config) {
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const std::string& module : json.Texts(key)) {
      const bool pattern = module.find_first_of("*\\[(") != std::string::npos;
      (pattern ? config.plain_patterns : config.plain_modules).push_back(module);
    }
  }
}

QuantizationConfig ReadFp8(const Config& json) {
  OneOf(json, "fmt", {"e4m3"});
  OneOf(json, "scale_fmt", {"float", "ue8m0"});
  if (json.Text("activation_scheme", "dynamic") != "dynamic") {
    json.Refuse("activation_scheme", kNoActivations);
  }
  // ModelOpt keeps the method's name when it turns a model's experts into NVFP4.
  for (const char* key : {"moe_quant_algo", "quant_algo"}) {
    if (json.Has(key)) json.Refuse(key, "ModelOpt's formats are not supported");
  }
  constexpr const char* kBlock = "weight_block_size";
  QuantizationConfig config{.matrices = json.Has(kBlock) || json.IsNull(kBlock)
                                            ? Blocks(json, kBlock)
                                            : Quantization{Encoding::kE4m3, 128, 128},
                            .scale_suffix = "_scale_inv"};
  ReadPlainModules(json, config);
  return config;
}

// Only the routed experts are quantised.
QuantizationConfig ReadMxfp4(const Config& json) {
  if (json.Text("quant_method") != "mxfp4") {
    json.Refuse("quant_method", "the supported one for this family is mxfp4");
  }
  QuantizationConfig config{.experts = kMxfp4};
  ReadPlainModules(json, config);
  return config;
}

Quantization ReadGroup(const Config& group) {
  if (!group.Has("weights")) group.Refuse("weights", "a group must quantise weights");
  const Config weights = group.Section("weights");
  if (weights.Text("type", "int") != "float") weights.Refuse("type", "only float is supported");
  if (weights.Size("num_bits", 8) != 8) weights.Refuse("num_bits", "only 8 is supported");
  if (!weights.Flag("symmetric", true)) weights.Refuse("symmetric", "zero points are unsupported");
  for (const char* key : {"input_activations", "output_activations"}) {
    if (group.Has(key) && !group.Section(key).Flag("dynamic", false)) {
      group.Section(key).Refuse("dynamic", kNoActivations);
    }
  }
  const std::string strategy = weights.Text("strategy");
  if (strategy == "block") return Blocks(weights, "block_structure");
  if (strategy != "channel") weights.Refuse("strategy", "the supported ones are channel, block");
  return {Encoding::kE4m3, 1, kWholeRow};
}

QuantizationConfig ReadCompressedTensors(const Config& json) {
  OneOf(json, "format", {"float-quantized", "naive-quantized"});
  for (const char* key : {"kv_cache_scheme", "sparsity_config", "transform_config"}) {
    if (!json.Section(key).empty()) json.Refuse(key, "it is not supported");
  }
  QuantizationConfig config{.scale_suffix = "_scale"};
  const Config groups = json.Section("config_groups");
  if (groups.empty()) json.Refuse("config_groups", "expected one group or more");
  for (const std::string& name : groups.Keys()) {
    const Quantization own = ReadGroup(groups.Section(name));
    if (config.matrices.enabled() && own != config.matrices) {
      groups.Refuse(name, "every group must quantise its weights in the same way");
    }
    config.matrices = own;
  }
  for (const std::string& module : json.Texts("ignore")) {
    if (module.starts_with("re:")) {
      config.plain_patterns.push_back(module.substr(3));
    } else {
      config.plain_modules.push_back(module);
    }
  }
  return config;
}

}  // namespace

int QuantizationConfig::kept_layers() const {
  return static_cast<int>(std::ranges::count(layer_is_kept, true));
}

QuantizationConfig ReadQuantizationConfig(const Config& json, bool transposed_experts) {
  if (!json.Has("quantization_config")) return {};
  const Config section = json.Section("quantization_config");
  if (transposed_experts) return ReadMxfp4(section);
  const std::string method = section.Text("quant_method");
  if (method != "fp8" && method != "compressed-tensors") {
    section.Refuse("quant_method", "the supported ones are fp8, compressed-tensors");
    return {};
  }
  QuantizationConfig config = method == "fp8" ? ReadFp8(section) : ReadCompressedTensors(section);
  config.experts = OneOf(json, "expert_dtype", {"fp8", "fp4"}) == "fp4" ? kMxfp4 : config.matrices;
  return config;
}

std::string NameOf(Quantization quantization) {
  if (quantization.encoding == Encoding::kE2m1) return "mxfp4";
  if (quantization.block_cols == kWholeRow) return "e4m3 by channel";
  return absl::StrCat("e4m3 ", quantization.block_rows, "x", quantization.block_cols);
}

}  // namespace lockstep
