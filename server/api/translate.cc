#include "server/api/translate.h"

#include "absl/strings/str_format.h"
#include "loaders/chat/chat_template.h"
#include "runtime/engine/random.h"
#include "runtime/spec/fingerprint.h"
#include "runtime/spec/numerics.h"
#include "server/api/speculative_config.h"

namespace lockstep {
namespace {

template <typename T>
void Extend(google::protobuf::RepeatedField<T>* field, const std::vector<T>& values) {
  field->Add(values.begin(), values.end());
}

SamplingParams FromProto(const v1::SamplingParams& proto) {
  SamplingParams params;
  if (proto.has_max_tokens()) params.max_tokens = proto.max_tokens();
  if (proto.has_temperature()) params.temperature = proto.temperature();
  if (proto.has_top_p()) params.top_p = proto.top_p();
  if (proto.has_repetition_penalty()) params.repetition_penalty = proto.repetition_penalty();
  if (proto.has_seed()) params.seed = proto.seed();
  if (proto.has_n()) params.n = proto.n();
  params.min_tokens = proto.min_tokens();
  params.top_k = proto.top_k();
  params.min_p = proto.min_p();
  params.repetition_ignores_prompt = proto.repetition_ignores_prompt();
  params.presence_penalty = proto.presence_penalty();
  params.frequency_penalty = proto.frequency_penalty();
  params.logit_bias.insert(proto.logit_bias().begin(), proto.logit_bias().end());
  params.stop.assign(proto.stop().begin(), proto.stop().end());
  params.stop_token_ids.assign(proto.stop_token_ids().begin(), proto.stop_token_ids().end());
  params.ignore_eos = proto.ignore_eos();
  params.keep_special_tokens = proto.keep_special_tokens();
  params.keep_stop = proto.keep_stop();
  params.trim_after_stop = proto.trim_after_stop();
  params.stop_sees_special_tokens = proto.stop_sees_special_tokens();
  params.stop_before_min_tokens = proto.stop_before_min_tokens();
  params.min_tokens_bans_eos = proto.min_tokens_bans_eos();
  return params;
}

v1::SpeculativeConfig ToProto(const SpeculationOptions& options) {
  v1::SpeculativeConfig config;
  config.set_method(NameOf(options.method));
  config.set_num_speculative_tokens(options.tokens);
  config.set_adaptive(options.adaptive);
  if (options.method == SpeculationOptions::Method::kNgram) {
    config.set_prompt_lookup_min(options.shortest_ngram);
    config.set_prompt_lookup_max(options.longest_ngram);
  }
  return config;
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  // The two libraries number their codes alike.
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::StatusOr<const Tokenizer*> TokenizerOf(const ModelInfo& model) {
  if (model.tokenizer != nullptr) return model.tokenizer.get();
  return absl::FailedPreconditionError(
      "this model has no tokenizer.json, and is served in token ids");
}

// Real text has about four bytes a token.
size_t MaxPromptBytes(const ModelInfo& model) {
  return std::max<size_t>(size_t{32} * model.max_model_len, 1 << 16);
}

absl::StatusOr<GenerateRequest> FromProto(const v1::GenerateRequest& proto,
                                          const ModelInfo& model) {
  if (!v1::LogprobsMode_IsValid(proto.logprobs_mode())) {
    return Invalid("logprobs_mode is %d, which this server does not know",
                   static_cast<int>(proto.logprobs_mode()));
  }
  constexpr LogProbsMode kModes[] = {LogProbsMode::kTemperature, LogProbsMode::kRaw,
                                     LogProbsMode::kProcessed};
  GenerateRequest request{
      .id = proto.request_id(),
      .prompt = {proto.prompt_token_ids().begin(), proto.prompt_token_ids().end()},
      .output = {proto.output_token_ids().begin(), proto.output_token_ids().end()},
      .sampling = FromProto(proto.sampling()),
      .logprobs_mode = kModes[proto.logprobs_mode()],
      .top_logprobs = proto.top_logprobs(),
      .return_routes = proto.return_routed_experts(),
      .return_kept = !proto.omit_kept_token_ids(),
      .speculate = !proto.has_speculate() || proto.speculate()};
  if (proto.has_prompt_logprobs()) request.prompt_logprobs = proto.prompt_logprobs();
  if (proto.prompt().empty()) return request;
  if (!request.prompt.empty()) {
    return Invalid("prompt and prompt_token_ids are both given; give one");
  }
  if (model.tokenizer == nullptr) {
    return Invalid("prompt needs a tokenizer, and this model has none; use prompt_token_ids");
  }
  if (const size_t limit = MaxPromptBytes(model); proto.prompt().size() > limit) {
    return Invalid("prompt has %d bytes; at this max_model_len the limit is %d",
                   proto.prompt().size(), limit);
  }
  auto ids = model.tokenizer->Encode(proto.prompt(), /*add_special_tokens=*/true);
  LS_RETURN_IF_ERROR(WithContext(ids.status(), "prompt"));
  request.prompt = *std::move(ids);
  request.prompt_field = "prompt";
  return request;
}

ScoreRequest FromProto(const v1::ScoreRequest& proto) {
  return {.token_ids = {proto.token_ids().begin(), proto.token_ids().end()},
          .temperature = proto.has_temperature() ? proto.temperature() : 1,
          .return_routes = proto.return_routed_experts(),
          .return_logits = proto.return_logits(),
          .top_logprobs = proto.top_logprobs()};
}

TraceRequest FromProto(const v1::TraceRequest& proto) {
  return {.token_ids = {proto.token_ids().begin(), proto.token_ids().end()},
          .first_position = proto.first_position(),
          .decode_tokens = proto.decode_tokens()};
}

void Append(const Delta& delta, v1::Completion& completion) {
  completion.set_index(delta.index);
  completion.set_seed(delta.seed);
  Extend(completion.mutable_token_ids(), delta.token_ids);
  Extend(completion.mutable_logprobs(), delta.logprobs);
  Extend(completion.mutable_top_token_ids(), delta.top_token_ids);
  Extend(completion.mutable_top_logprobs(), delta.top_logprobs);
  Extend(completion.mutable_kept_token_ids(), delta.kept_token_ids);
  Extend(completion.mutable_kept_counts(), delta.kept_counts);
  Extend(completion.mutable_routed_experts(), delta.routes);
  if (delta.weights != nullptr) {
    v1::WeightSpan& span = *completion.add_weight_versions();
    span.set_first_token(delta.earlier_tokens);
    span.set_weight_version(delta.weights->version);
    span.set_weight_hash(delta.weights->hash);
  }
  completion.mutable_text()->append(delta.text);
  completion.set_stop_string(delta.stop_string);
  completion.set_finish_reason(NameOf(delta.finish_reason));
}

void Append(const Scores& scores, const WeightIdentity& weights, v1::ScoreResponse& response) {
  Extend(response.mutable_logprobs(), scores.logprobs);
  Extend(response.mutable_top_token_ids(), scores.top_token_ids);
  Extend(response.mutable_top_logprobs(), scores.top_logprobs);
  Extend(response.mutable_ranks(), scores.ranks);
  Extend(response.mutable_logits(), scores.logits);
  response.set_weight_version(weights.version);
  response.set_weight_hash(weights.hash);
}

void Append(const Delta& delta, v1::ScoreResponse& response) {
  if (delta.scores) Append(*delta.scores, *delta.weights, response);
  Extend(response.mutable_routed_experts(), delta.routes);
}

void Append(const Delta& delta, v1::TraceResponse& response) {
  for (const TracedValue& value : delta.trace) {
    v1::TracedValue& added = *response.add_values();
    added.set_name(value.name);
    Extend(added.mutable_hashes(), value.hashes);
  }
  response.set_weight_version(delta.weights->version);
  response.set_weight_hash(delta.weights->hash);
}

v1::ServerInfo Describe(const ServerOptions& options, const ModelInfo& model,
                        Arithmetic arithmetic) {
  v1::ServerInfo info;
  v1::Precision& precision = *info.mutable_precision();
  precision.set_moe_gate_fp32(model.precision.moe_gate_fp32);
  precision.set_rope_fp32(model.precision.rope_fp32);
  precision.set_high_precision_norm(model.precision.high_precision_norm);
  precision.set_lm_head_fp32(model.precision.lm_head_fp32);
  precision.set_dtype(DTypeName(model.precision.dtype));
  info.set_arithmetic(NameOf(arithmetic));
  info.set_numerics_version(kNumericsVersion);
  info.set_instance_id(absl::StrFormat("%016x", FreshSeed()));
  info.set_numerics_fingerprint(NumericsFingerprint(model.spec, model.rounding));
  info.set_numerics(DescribeNumerics(model.spec, model.rounding));
  info.set_version(LOCKSTEP_VERSION);
  info.set_device(model.device);
  info.set_rl_mode(options.rl_mode);

  info.set_model(options.model);
  info.set_model_type(model.spec.model_type);
  info.set_vocab_size(model.spec.vocab_size);
  info.set_moe_layers(model.spec.routes().layers);
  info.set_num_experts(model.spec.routes().experts);
  info.set_experts_per_token(model.spec.routes().top_k);
  const QuantizationConfig& quantization = model.spec.quantization;
  info.set_quantized_layers(quantization.kept_layers());
  if (info.quantized_layers() > 0) info.set_expert_quantization(NameOf(quantization.experts));
  Extend(info.mutable_eos_token_ids(), model.spec.eos_token_ids);
  info.set_has_tokenizer(model.tokenizer != nullptr);
  info.set_has_chat_template(info.has_tokenizer() && model.chat_template->status().ok());

  info.set_max_model_len(model.max_model_len);
  info.set_max_num_seqs(model.scheduling.max_sequences);
  info.set_max_num_batched_tokens(model.scheduling.max_tokens);
  info.set_block_size(model.scheduling.block_size);
  info.set_num_kv_blocks(model.scheduling.blocks);
  info.set_expert_parallel_size(model.layout.ep);
  info.set_tensor_parallel_size(model.layout.tp);
  info.set_prefix_caching(options.engine.prefix_caching);
  if (model.speculation.method != SpeculationOptions::Method::kNone) {
    *info.mutable_speculative_config() = ToProto(model.speculation);
  }
  return info;
}

}  // namespace lockstep
