// Qwen3: GQA with q/k norms, and dense MLPs.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"
#include "runtime/spec/read_qwen.h"

namespace lockstep::families::qwen3 {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {.max_positions = 32768});
  Gqa gqa = ReadGqa(json, {.head_dim = 128, .kv_heads_required = true}, spec);
  gqa.qk_norm = true;
  RefuseSlidingWindows(json);
  SetMixers(gqa, spec);
  SetFfns(ReadMlp(json), spec);
  return spec;
}

}  // namespace

extern const Family kFamily = {"Qwen3ForCausalLM", Read, {"Qwen2Tokenizer"}};

}  // namespace lockstep::families::qwen3
