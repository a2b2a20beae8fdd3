// A trainer reads its config through the daemon's code, so that no constant can differ by a bit.

#include "base/status.h"
#include "capi/internal.h"
#include "runtime/spec/numerics.h"
#include "runtime/spec/read_spec.h"
#include "runtime/spec/spec_json.h"
#include "runtime/spec/temperature.h"

namespace lockstep::capi {
namespace {

absl::StatusOr<ModelSpec> Parse(const char* text) {
  LS_ASSIGN_OR_RETURN(const Config json, Config::Parse(text, "the model's config"));
  return ParseModelSpec(json);
}

// Sets `*text` to what `describe` says of the model, which lasts as long as `kept` does.
int DescribeModel(const char* json, lockstep_precision precision,
                  std::string (*describe)(const ModelSpec&, const RoundingPlan&), std::string& kept,
                  const char** text) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const ModelSpec spec, Parse(json));
    if (precision.dtype != LOCKSTEP_BF16 && precision.dtype != LOCKSTEP_F32) {
      return Invalid("dtype is %d, which is neither bf16 nor fp32", precision.dtype);
    }
    const Precision flags{.dtype = precision.dtype == LOCKSTEP_BF16 ? DType::kBf16 : DType::kF32,
                          .moe_gate_fp32 = precision.moe_gate_fp32 != 0,
                          .rope_fp32 = precision.rope_fp32 != 0,
                          .high_precision_norm = precision.high_precision_norm != 0,
                          .lm_head_fp32 = precision.lm_head_fp32 != 0};
    kept = describe(spec, ResolveRounding(spec, flags));
    *text = kept.c_str();
    return absl::OkStatus();
  });
}

void FillModel(const Gqa& gqa, lockstep_model& model) {
  model.head_dim = gqa.head_dim;
  model.attention_scale = gqa.scale;
}

void FillModel(const Mla& mla, lockstep_model& model) {
  model.head_dim = mla.qk_head_dim();
  model.attention_scale = mla.scale;
  model.kv_rank = mla.kv_lora_rank;
  model.plain_dim = mla.qk_nope_head_dim;
  model.adjacent_rope = mla.interleaved_rope;
}

void FillModel(const CompressedAttention& mixer, lockstep_model& model) {
  model.head_dim = mixer.head_dim;
  model.attention_scale = mixer.scale;
  model.window = mixer.window;
  model.output_groups = mixer.output_groups;
}

void FillModel(const GatedDeltaNet& /*net*/, lockstep_model& /*model*/) {}

void FillModel(const Moe& moe, lockstep_model& model) {
  const RoutingRule& rule = moe.rule;
  model.router_is_fp32 = moe.router_is_fp32;
  model.swiglu_limit = moe.swiglu_limit;
  model.rule = {static_cast<int32_t>(rule.scoring),
                rule.top_k,
                rule.normalize,
                rule.num_groups,
                rule.top_groups,
                rule.scale};
}

}  // namespace

extern "C" {

const char* lockstep_model_types() {
  static const std::string kTypes = ModelTypes();
  return kTypes.c_str();
}

int32_t lockstep_has_family(const char* model_type) { return HasFamily(model_type) ? 1 : 0; }

int32_t lockstep_is_greedy(float temperature) { return IsGreedy(temperature) ? 1 : 0; }

int lockstep_read_config(const char* json, lockstep_model* model) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const ModelSpec spec, Parse(json));
    // That struct has no place for what these compute.
    if (spec.final_norm.form != NormForm::kRoundsTwice) {
      return Invalid("%s is described only by lockstep_describe_model", spec.model_type);
    }
    const HyperConnectionRule rule = spec.hyper_connections.value_or(HyperConnectionRule());
    *model = {.rotary_dim = spec.ropes[0].rotary_dim(),
              .qk_norm = spec.has_qk_norm(),
              .norm_epsilon = spec.final_norm.epsilon,
              .logits_divisor = spec.logits_divisor,
              .adjacent_rope = 1,
              .latent_epsilon = Mla::kNormEpsilon,
              .streams = {rule.streams, rule.sinkhorn_rounds, rule.epsilon}};
    const Moe* moe = spec.First<Moe>();
    FillModel(moe != nullptr ? *moe : Moe(), *model);
    for (const LayerSpec& layer : spec.layers) {
      std::visit([&](const auto& mixer) { FillModel(mixer, *model); }, layer.mixer);
      if (const IndexerSpec* indexer = layer.indexer()) {
        model->index_dim = indexer->dim;
        model->index_top_k = indexer->top_k;
      }
    }
    return absl::OkStatus();
  });
}

int lockstep_describe_model(const char* json, lockstep_precision precision, const char** spec) {
  thread_local std::string kept;
  return DescribeModel(json, precision, SpecJson, kept, spec);
}

int lockstep_describe_numerics(const char* json, lockstep_precision precision,
                               const char** numerics) {
  thread_local std::string kept;
  return DescribeModel(json, precision, DescribeNumerics, kept, numerics);
}

int lockstep_compare_numerics(const char* trainer, const char* server) {
  return Guard(
      [&] { return CompareNumerics({trainer, "in the trainer"}, {server, "on the server"}); });
}

int lockstep_rope_table(const char* json, int32_t compressed, int32_t positions, float* table) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const ModelSpec spec, Parse(json));
    if (positions < 0) return Invalid("positions is %d", positions);
    if (compressed != 0 && spec.ropes.size() < 2) {
      return Invalid("%s has no compressed attention", spec.model_type);
    }
    const RopeSpec& rope = spec.ropes[compressed != 0 ? 1 : 0];
    FillRopeTable(rope, 0, {table, static_cast<size_t>(positions) * rope.rotary_dim()});
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace lockstep::capi
