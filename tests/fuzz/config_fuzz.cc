// config.json, and then generation_config.json. What is accepted must be a model that can run.

#include <cmath>

#include "base/check.h"
#include "runtime/spec/model_spec.h"
#include "tests/fuzz/fuzz_input.h"

namespace lockstep::fuzz {
namespace {

bool Run(const Input& input) {
  Write("generation_config.json", input.rest.empty() ? "{}" : input.rest);
  const auto config = ReadModelConfig(Write("config.json", input.json).parent_path());
  if (!Accepted(config.status())) return false;

  LS_CHECK(config->kv_width() > 0 && config->q_width() % config->kv_width() == 0);
  LS_CHECK(config->rope.rotary_dim() > 0 && config->rope.rotary_dim() <= config->head_dim);
  for (const int32_t id : config->eos_token_ids) LS_CHECK(id >= 0 && id < config->vocab_size);
  for (const float factor : {config->norm_epsilon, config->attention_scale, config->logits_divisor,
                             config->rope.table_factor}) {
    LS_CHECK(std::isfinite(factor) && factor > 0);
  }
  for (const float frequency : config->rope.inverse_frequencies) {
    LS_CHECK(std::isfinite(frequency * static_cast<float>(config->max_positions)));
  }
  if (config->moe_layers() < config->layers()) LS_CHECK(config->dense_width > 0);
  if (config->moe_layers() > 0) {
    LS_CHECK(config->routes_per_token() > 0 && config->moe.rule.top_k <= config->moe.experts);
  }
  return true;
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return lockstep::fuzz::Run({data, size}) ? 0 : lockstep::fuzz::kLeaveOutOfCorpus;
}
