// How a family's checkpoints spell their tensors, where families differ.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

// Where a checkpoint has its MTP head.
enum class MtpLayout : uint8_t {
  kNone,       // The family has none that is served.
  kNextLayer,  // as one more layer after the last, as in DeepSeek-V3
  kModule,     // under "mtp.", as in Qwen3.5
};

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
  static constexpr char kGateUp[] = "gate_up_proj.weight";  // of transposed experts, for those two
  static constexpr char kRouterBias[] = "mlp.gate.bias";

  // After the name of a tensor of transposed experts, in MXFP4.
  static constexpr char kBlocks[] = "_blocks";
  static constexpr char kBlockScales[] = "_scales";

  // Each accepted spelling under "model.layers.N.", from the usual one in files to the one that
  // transformers has in memory.
  std::vector<std::string> router = {kRouter};
  std::vector<std::string> gate_up = {"mlp.experts.gate_up_proj"};  // [experts, 2 width, hidden]
  std::vector<std::string> down = {"mlp.experts.down_proj"};        // [experts, hidden, width]
  bool per_expert = true;      // also "mlp.experts.E.gate_proj.weight" and so on
  bool usually_fused = false;  // even so, the releases that are not quantised do without those
  // As gpt-oss has them: [experts, hidden, 2 width] with the gate in the even columns, and
  // [experts, width, hidden]. In MXFP4 each is NAME_blocks and NAME_scales, and is not transposed.
  bool transposed_experts = false;
  std::string shared_expert = "mlp.shared_experts.";
  // DeltaNet has in_proj_qkvz and in_proj_ba, with all the rows of each key head together.
  bool fused_by_key_head = false;
  std::vector<std::string> unused;  // modules that are passed over, by their whole names
  MtpLayout mtp = MtpLayout::kNone;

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
