// Qwen2 and Qwen2.5: GQA with biases, and dense MLPs.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"
#include "runtime/spec/read_qwen.h"

namespace lockstep::families::qwen2 {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 32768});
  Gqa gqa = ReadGqa(json, {.kv_heads_required = true}, spec);
  gqa.qkv_bias = true;  // No key of config.json says so, and attention_bias has no effect.
  gqa.output_bias = false;
  RefuseSlidingWindows(json);
  SetMixers(gqa, spec);
  SetFfns(ReadMlp(json), spec);
  return spec;
}

}  // namespace

extern const Family kFamily = {"Qwen2ForCausalLM", Read, {"Qwen2Tokenizer", /*overrides=*/true}};

}  // namespace lockstep::families::qwen2
