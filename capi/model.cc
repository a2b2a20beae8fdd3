// A trainer reads its config through the daemon's code, so that no constant can differ by a bit.

#include "base/status.h"
#include "capi/internal.h"
#include "runtime/spec/numerics.h"

namespace lockstep::capi {
namespace {

absl::StatusOr<ModelConfig> Parse(const char* text) {
  LS_ASSIGN_OR_RETURN(const Config json, Config::Parse(text, "the model's config"));
  return MapModelConfig(json);
}

}  // namespace

extern "C" {

int lockstep_read_config(const char* json, lockstep_model* model) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const ModelConfig config, Parse(json));
    const RoutingRule& rule = config.moe.rule;
    *model = {.head_dim = config.head_dim,
              .rotary_dim = config.rope.rotary_dim(),
              .router_is_fp32 = config.moe.router_is_fp32,
              .qk_norm = config.qk_norm,
              .norm_epsilon = config.norm_epsilon,
              .attention_scale = config.attention_scale,
              .logits_divisor = config.logits_divisor,
              .swiglu_limit = config.swiglu_limit,
              .rule = {static_cast<int32_t>(rule.scoring), rule.top_k, rule.normalize,
                       rule.num_groups, rule.top_groups, rule.scale},
              .kv_rank = config.latent.kv_rank,
              .plain_dim = config.latent.plain_dim,
              .adjacent_rope = config.latent.adjacent_rope,
              .latent_epsilon = LatentConfig::kNormEpsilon,
              .index_dim = config.indexer.dim,
              .index_top_k = config.indexer.top_k,
              .window = config.windowed.window,
              .output_groups = config.windowed.output_groups,
              .streams = {config.streams.streams, config.streams.sinkhorn_rounds,
                          config.streams.epsilon}};
    return absl::OkStatus();
  });
}

int lockstep_describe_numerics(const char* json, lockstep_precision precision,
                               const char** numerics) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const ModelConfig config, Parse(json));
    if (precision.dtype != LOCKSTEP_BF16 && precision.dtype != LOCKSTEP_F32) {
      return Invalid("dtype is %d, which is neither bf16 nor fp32", precision.dtype);
    }
    thread_local std::string text;
    text = DescribeNumerics(config,
                            {.dtype = precision.dtype == LOCKSTEP_BF16 ? DType::kBf16 : DType::kF32,
                             .moe_gate_fp32 = precision.moe_gate_fp32 != 0,
                             .rope_fp32 = precision.rope_fp32 != 0,
                             .high_precision_norm = precision.high_precision_norm != 0,
                             .lm_head_fp32 = precision.lm_head_fp32 != 0});
    *numerics = text.c_str();
    return absl::OkStatus();
  });
}

int lockstep_compare_numerics(const char* trainer, const char* server) {
  return Guard(
      [&] { return CompareNumerics({trainer, "in the trainer"}, {server, "on the server"}); });
}

int lockstep_rope_table(const char* json, int32_t compressed, int32_t positions, float* table) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const ModelConfig config, Parse(json));
    if (positions < 0) return Invalid("positions is %d", positions);
    if (compressed != 0 && config.mechanism != Mechanism::kWindowed) {
      return Invalid("%s has no compressed attention", config.model_type);
    }
    const RopeConfig& rope = compressed != 0 ? config.windowed.compressed_rope : config.rope;
    FillRopeTable(rope, 0, {table, static_cast<size_t>(positions) * rope.rotary_dim()});
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace lockstep::capi
