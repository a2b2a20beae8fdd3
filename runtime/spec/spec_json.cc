#include "runtime/spec/spec_json.h"

#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

using Json = nlohmann::json;

Json JsonOf(const std::optional<IndexerSpec>& indexer) {
  if (!indexer) return nullptr;
  return {{"heads", indexer->heads},
          {"dim", indexer->dim},
          {"top_k", indexer->top_k},
          {"interleaved_rope", indexer->interleaved_rope}};
}

Json JsonOf(const Gqa& gqa) {
  return {{"type", "gqa"},
          {"heads", gqa.heads},
          {"kv_heads", gqa.kv_heads},
          {"head_dim", gqa.head_dim},
          {"scale", gqa.scale},
          {"qkv_bias", gqa.qkv_bias},
          {"output_bias", gqa.output_bias},
          {"qk_norm", gqa.qk_norm},
          {"window", gqa.window},
          {"sinks", gqa.sinks},
          {"output_gate", gqa.output_gate}};
}

Json JsonOf(const GatedDeltaNet& net) {
  return {{"type", "gated_delta_net"},        {"key_heads", net.key_heads},
          {"value_heads", net.value_heads},   {"key_dim", net.key_dim},
          {"value_dim", net.value_dim},       {"conv_taps", net.conv_taps},
          {"l2_norm_epsilon", kL2NormEpsilon}};
}

Json JsonOf(const Mla& mla) {
  return {{"type", "mla"},
          {"heads", mla.heads},
          {"q_lora_rank", mla.q_lora_rank},
          {"kv_lora_rank", mla.kv_lora_rank},
          {"qk_nope_head_dim", mla.qk_nope_head_dim},
          {"qk_rope_head_dim", mla.qk_rope_head_dim},
          {"v_head_dim", mla.v_head_dim},
          {"scale", mla.scale},
          {"norm_epsilon", Mla::kNormEpsilon},
          {"interleaved_rope", mla.interleaved_rope},
          {"top_k", mla.top_k},
          {"indexer", JsonOf(mla.indexer)}};
}

Json JsonOf(const CompressedAttention& mixer) {
  return {{"type", "compressed"},
          {"heads", mixer.heads},
          {"head_dim", mixer.head_dim},
          {"q_lora_rank", mixer.q_lora_rank},
          {"window", mixer.window},
          {"output_groups", mixer.output_groups},
          {"output_rank", mixer.output_rank},
          {"scale", mixer.scale},
          {"ratio", mixer.ratio},
          {"indexer", JsonOf(mixer.indexer)}};
}

Json JsonOf(const Mlp& mlp) {
  return {{"type", "mlp"},
          {"width", mlp.width},
          {"bias", mlp.bias},
          {"swiglu_limit", mlp.swiglu_limit}};
}

Json JsonOf(const Moe& moe) {
  const RoutingRule& rule = moe.rule;
  return {{"type", "moe"},
          {"experts", moe.experts},
          {"width", moe.width},
          {"shared_width", moe.shared_width},
          {"shared_gate", moe.shared_gate},
          {"bias", moe.bias},
          {"swiglu_limit", moe.swiglu_limit},
          {"swiglu_form", moe.swiglu_form},
          {"hashed", moe.hashed},
          {"router_bias", moe.has_router_bias()},
          {"router_is_fp32", moe.router_is_fp32},
          {"rule",
           {{"scoring", rule.scoring},
            {"top_k", rule.top_k},
            {"normalize", rule.normalize},
            {"num_groups", rule.num_groups},
            {"top_groups", rule.top_groups},
            {"scale", rule.scale}}}};
}

Json JsonOf(const TensorNames& names) {
  return {{"canonical",
           {{"router", TensorNames::kRouter},
            {"experts", TensorNames::kExperts},
            {"gate_up", Json::array({TensorNames::kGate, TensorNames::kUp})},
            {"down", Json::array({TensorNames::kDown})}}},
          {"router", names.router},
          {"gate_up", names.gate_up},
          {"down", names.down},
          {"per_expert", names.per_expert},
          {"transposed_experts", names.transposed_experts},
          {"shared_expert", names.shared_expert},
          {"fused_by_key_head", names.fused_by_key_head},
          {"unused", names.unused},
          {"renames", names.renames},
          {"expert_renames", names.expert_renames}};
}

Json JsonOf(RoundingPlan::Rope rope) {
  return {{"fp32", rope.fp32}, {"downcast_table", rope.downcast_table}};
}

Json JsonOf(const RoundingPlan& plan) {
  return {{"activations", DTypeName(plan.activations)},
          {"router_logits", DTypeName(plan.router_logits)},
          {"routing_weights", DTypeName(plan.routing_weights)},
          {"logits", DTypeName(plan.logits)},
          {"norm_high_precision", plan.norm_high_precision},
          {"qk_norm_high_precision", plan.qk_norm_high_precision},
          {"rope", JsonOf(plan.rope)},
          {"unrotated_key", DTypeName(plan.unrotated_key)},
          {"key_rope", JsonOf(plan.key_rope)}};
}

}  // namespace

std::string SpecJson(const ModelSpec& spec, const RoundingPlan& rounding) {
  Json json = {{"model_type", spec.model_type},
               {"architecture", spec.architecture},
               {"vocab_size", spec.vocab_size},
               {"hidden_size", spec.hidden_size},
               {"tied_embeddings", spec.tied_embeddings},
               {"norm_epsilon", spec.final_norm.epsilon},
               {"zero_centered_norms", spec.final_norm.form == NormForm::kZeroCentered},
               {"embedding_multiplier", spec.embedding_multiplier},
               {"residual_multiplier", spec.residual_multiplier},
               {"logits_divisor", spec.logits_divisor},
               {"has_qk_norm", spec.has_qk_norm()},
               {"hyper_connections", nullptr},
               {"names", JsonOf(spec.names)},
               {"rounding", JsonOf(rounding)}};
  if (const auto& rule = spec.hyper_connections) {
    json["hyper_connections"] = {{"streams", rule->streams},
                                 {"sinkhorn_rounds", rule->sinkhorn_rounds},
                                 {"epsilon", rule->epsilon}};
  }
  for (const RopeSpec& rope : spec.ropes) {
    json["ropes"].push_back({{"rotary_dim", rope.rotary_dim()}});
  }
  const auto part = [](const auto& one) { return JsonOf(one); };
  for (const LayerSpec& layer : spec.layers) {
    json["layers"].push_back({{"rope_index", layer.rope_index},
                              {"norm_epsilon", layer.norm.epsilon},
                              {"mixer", std::visit(part, layer.mixer)},
                              {"ffn", std::visit(part, layer.ffn)}});
  }
  return json.dump();
}

}  // namespace lockstep
