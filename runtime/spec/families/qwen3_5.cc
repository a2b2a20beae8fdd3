// Qwen3.5 and Qwen3.6, dense: Gated DeltaNet, gated attention, and MLPs.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"
#include "runtime/spec/read_qwen.h"

namespace lockstep::families::qwen3_5 {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadQwenHybrid(json);
  SetFfns(ReadMlp(json), spec);
  NameAsLanguageModel(spec.names);
  return spec;
}

}  // namespace

extern const Family kFamily = {"Qwen3_5ForCausalLM",
                               Read,
                               {"Qwen3_5Tokenizer", /*overrides=*/true},
                               "Qwen3_5ForConditionalGeneration"};

}  // namespace lockstep::families::qwen3_5
