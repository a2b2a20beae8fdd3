// How a family's checkpoints spell their tensors, where families differ.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace lockstep {

struct TensorNames {
  // Replacements, made in one pass. Where two match, the earlier match wins, and then the longer.
  using Renames = std::vector<std::pair<std::string, std::string>>;

  // Under "model.layers.N.", the names that weight_hash gives these tensors in every family. An
  // expert's id and a dot come between kExperts and its projection.
  static constexpr char kRouter[] = "mlp.gate.weight";
  static constexpr char kExperts[] = "mlp.experts.";
  static constexpr char kGate[] = "gate_proj.weight";
  static constexpr char kUp[] = "up_proj.weight";
  static constexpr char kDown[] = "down_proj.weight";

  // Each accepted spelling under "model.layers.N.", from the usual one in files to the one that
  // transformers has in memory.
  std::vector<std::string> router = {kRouter};
  std::vector<std::string> gate_up = {"mlp.experts.gate_up_proj"};  // [experts, 2 width, hidden]
  std::vector<std::string> down = {"mlp.experts.down_proj"};        // [experts, hidden, width]
  bool per_expert = true;  // also "mlp.experts.E.gate_proj.weight" and so on

  // From transformers' names to those of the original release, if it has its own.
  Renames renames;
  Renames expert_renames;  // in their place, for a routed or shared expert
  Renames saved_renames;   // from those to the ones that save_pretrained writes

  // The name in the original release.
  std::string Original(const std::string& name) const;
  // That, and the other names under which the tensor is saved.
  std::vector<std::string> Aliases(const std::string& name) const;
};

}  // namespace lockstep
