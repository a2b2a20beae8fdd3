// Llama 3: GQA and dense MLPs.
#include "runtime/spec/family.h"
#include "runtime/spec/read_layers.h"

namespace lockstep::families::llama {
namespace {

ModelSpec Read(const Config& json) {
  ModelSpec spec = ReadTrunk(json, {});
  SetMixers(ReadGqa(json, {}, spec), spec);
  Mlp mlp = ReadMlp(json);
  mlp.bias = json.Flag("mlp_bias", false);
  SetFfns(mlp, spec);
  return spec;
}

}  // namespace

extern const Family kFamily = {"LlamaForCausalLM", Read};

}  // namespace lockstep::families::llama
