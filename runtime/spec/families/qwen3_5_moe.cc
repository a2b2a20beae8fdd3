// Qwen3.5 and Qwen3.6 with experts: Gated DeltaNet, gated attention, and a gated shared expert.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"
#include "runtime/spec/read_qwen.h"

namespace lockstep::families::qwen3_5_moe {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadQwenHybrid(json);
  SetFfns(ReadQwenHybridMoe(json), spec);
  NameAsLanguageModel(spec.names);
  spec.names.usually_fused = true;
  return spec;
}

}  // namespace

extern const Family kFamily = {"Qwen3_5MoeForCausalLM",
                               Read,
                               {"Qwen3_5Tokenizer", /*overrides=*/true},
                               "Qwen3_5MoeForConditionalGeneration"};

}  // namespace lockstep::families::qwen3_5_moe
