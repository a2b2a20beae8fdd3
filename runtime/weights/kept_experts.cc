#include "runtime/weights/kept_experts.h"

#include "absl/strings/match.h"
#include "base/status.h"
#include "loaders/tokenizer/regex.h"

namespace lockstep {
namespace {

using Names = std::vector<std::string>;

// The modules that hold all of a layer's routed experts.
Names Containers(const ModelSpec& spec, int layer) {
  const std::string prefix = spec.LayerPrefix(layer);
  Names names;
  for (const std::string& tensor : spec.names.gate_up) {
    for (const std::string& name : {prefix + tensor, spec.names.Original(prefix + tensor)}) {
      names.push_back(name.substr(0, name.rfind('.')));
    }
  }
  return names;
}

// Whether `module` is the container, holds it, is in it, or is the end of its name.
bool Overlaps(const std::string& module, const std::string& container) {
  return absl::StartsWith(container + ".", module + ".") ||
         absl::StartsWith(module, container + ".") || absl::EndsWith(container, "." + module);
}

// From the start of a name, as in Python. The first expert stands for all.
bool Matches(const Regex& pattern, const std::string& container) {
  return std::ranges::any_of(Names{"", ".0.gate_proj", ".0.up_proj", ".0.down_proj"},
                             [&](const std::string& rest) {
                               const auto found = pattern.Find(container + rest, 0);
                               return found.ok() && found->has_value() && (*found)->begin == 0;
                             });
}

}  // namespace

absl::Status KeepExpertsQuantized(ModelSpec& spec) {
  QuantizationConfig& quantization = spec.quantization;
  if (!quantization.experts.enabled()) return absl::OkStatus();
  std::vector<std::unique_ptr<Regex>> patterns;
  for (const std::string& text : quantization.plain_patterns) {
    // If one that cannot be read does name experts, their types will show it.
    if (auto pattern = Regex::Perl(text); pattern.ok()) patterns.push_back(*std::move(pattern));
  }
  const auto is_plain = [&](const std::string& container) {
    return std::ranges::any_of(quantization.plain_modules,
                               [&](const auto& module) { return Overlaps(module, container); }) ||
           std::ranges::any_of(patterns, [&](const auto& one) { return Matches(*one, container); });
  };
  const auto is_kept = [&](int layer) {
    return spec.layer(layer).Find<Moe>() != nullptr &&
           std::ranges::none_of(Containers(spec, layer), is_plain);
  };
  for (int layer = 0; layer < spec.num_layers(); ++layer) {
    quantization.layer_is_kept.push_back(is_kept(layer));
  }
  if (quantization.kept_layers() == 0) return absl::OkStatus();
  if (spec.mtp) spec.mtp->experts_are_kept = is_kept(spec.num_layers());
  if (quantization.experts.block_cols % kMxBlock != 0) {
    return Invalid(
        "config.json: quantization_config has blocks of %d columns; experts stay quantised only "
        "with a multiple of %d, so add --dequantize",
        quantization.experts.block_cols, kMxBlock);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
