// config.json, and then generation_config.json. What is accepted must be a model that can run.

#include <cmath>

#include "base/check.h"
#include "runtime/spec/read_spec.h"
#include "tests/fuzz/fuzz_input.h"

namespace lockstep::fuzz {
namespace {

bool Run(const Input& input) {
  Write("generation_config.json", input.rest.empty() ? "{}" : input.rest);
  const auto spec = ReadModelSpec(Write("config.json", input.json).parent_path());
  if (!Accepted(spec.status())) return false;

  const auto check_positive = [](float factor) { LS_CHECK(std::isfinite(factor) && factor > 0); };
  for (const int32_t id : spec->eos_token_ids) LS_CHECK(id >= 0 && id < spec->vocab_size);
  check_positive(spec->logits_divisor);
  for (const RopeSpec& rope : spec->ropes) {
    check_positive(rope.table_factor);
    for (const float frequency : rope.inverse_frequencies) {
      LS_CHECK(std::isfinite(frequency * static_cast<float>(spec->max_positions)));
    }
  }
  for (const LayerSpec& layer : spec->layers) {
    const int rotary_dim = spec->ropes.at(layer.rope_index).rotary_dim();
    LS_CHECK(rotary_dim > 0);
    check_positive(layer.norm.epsilon);
    const auto check_scale = [&](const auto& mixer) {
      if constexpr (requires { mixer.scale; }) check_positive(mixer.scale);
    };
    std::visit(check_scale, layer.mixer);
    std::visit([](const auto& ffn) { LS_CHECK(ffn.width > 0); }, layer.ffn);
    if (const auto* gqa = layer.Find<Gqa>()) {
      LS_CHECK(gqa->kv_heads > 0 && gqa->heads % gqa->kv_heads == 0 && rotary_dim <= gqa->head_dim);
    }
    if (const auto* mla = layer.Find<Mla>()) LS_CHECK(rotary_dim == mla->qk_rope_head_dim);
    if (const auto* mixer = layer.Find<CompressedAttention>()) {
      LS_CHECK(rotary_dim <= mixer->head_dim);
    }
    if (const auto* net = layer.Find<GatedDeltaNet>()) {
      LS_CHECK(net->value_heads % net->key_heads == 0 && net->conv_taps <= kMaxConvTaps);
    }
    if (const auto* moe = layer.Find<Moe>()) {
      LS_CHECK(moe->rule.top_k > 0 && moe->rule.top_k <= moe->experts);
    }
  }
  return true;
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return lockstep::fuzz::Run({data, size}) ? 0 : lockstep::fuzz::kLeaveOutOfCorpus;
}
