#include "server/http/vllm_request.h"

#include "base/status.h"
#include "server/http/routed_experts.h"
#include "server/http/routes.h"

namespace lockstep::http::vllm {

absl::StatusOr<Shape> ReadRequest(const Call& call, const Fields& fields, Batch& batch) {
  LS_RETURN_IF_ERROR(CheckModel(call));
  v1::GenerateRequest& request = batch.shared;
  v1::SamplingParams& sampling = *request.mutable_sampling();
  ReadSharedSampling(fields, sampling);
  if (const auto most = fields.Get<int32_t>("max_tokens")) sampling.set_max_tokens(*most);
  sampling.set_min_tokens(fields.Get("min_tokens", 0));
  sampling.set_repetition_penalty(fields.Get("repetition_penalty", 1.0f));
  sampling.set_keep_stop(fields.Get("include_stop_str_in_output", false));
  if (const auto seed = fields.Get("seed", UINT64_MAX); seed != UINT64_MAX) sampling.set_seed(seed);
  fields.OnlyOff({"bad_words", "allowed_token_ids", "structured_outputs", "use_beam_search",
                  "logits_processors", "extra_args", "vllm_xargs", "flat_logprobs"});
  fields.Ignore({"detokenize", "output_kind", "skip_clone"});

  const ServerOptions& options = call.api().options;
  constexpr v1::LogprobsMode kModes[] = {v1::LOGPROBS_MODE_TEMPERATURE, v1::LOGPROBS_MODE_RAW,
                                         v1::LOGPROBS_MODE_PROCESSED};
  const std::optional<int> top = fields.Get<int32_t>("logprobs");
  if (top.value_or(0) < 0) fields.Refuse("logprobs", "expected 0 or more");
  if (top) request.set_logprobs_mode(kModes[static_cast<int>(options.logprobs_mode)]);
  request.set_top_logprobs(top.value_or(0));
  request.set_return_routed_experts(options.return_routed_experts);
  request.set_request_id(call.body().Get("request_id", "cmpl-" + NewRequestId()));
  batch.score_top = fields.Get<int32_t>("prompt_logprobs");
  if (batch.score_top.value_or(0) < 0) fields.Refuse("prompt_logprobs", "expected 0 or more");
  // A salt keeps old weights' keys from being used, which here they never are.
  call.body().Ignore({"user", "priority", "cache_salt"});
  return Shape{&call, request, top.has_value(), batch.score_top};
}

bool StreamsUsage(const Fields& body) {
  const Fields options = body.Section("stream_options");
  options.OnlyOff({"continuous_usage_stats", "include_obfuscation"});
  return options.Get("include_usage", false);
}

Json PromptLogProbs(const Shape& shape, const Result& result) {
  if (!shape.prompt_logprobs || !result.is_scored()) return nullptr;
  Json positions = Json::array({nullptr});
  for (int row = 0; row < result.scored.logprobs_size(); ++row) {
    auto tokens = Top(result.scored, row);
    tokens.resize(*shape.prompt_logprobs);
    Json entries;
    const auto add = [&](int32_t token, float logprob) {
      const auto above =
          std::ranges::find(tokens, token, [](const auto& top) { return top.first; }) -
          tokens.begin();
      entries.emplace(
          std::to_string(token),
          Json{{"logprob", logprob}, {"rank", above + 1}, {"decoded_token", shape.Spell(token)}});
    };
    add(result.sampled.prompt_token_ids(row + 1), result.scored.logprobs(row));
    for (const auto& [token, logprob] : tokens) add(token, logprob);
    positions.push_back(std::move(entries));
  }
  return positions;
}

Json Routes(const Shape& shape, const v1::Completion& completion) {
  if (completion.routed_experts().empty()) return nullptr;
  const ModelConfig& config = shape.call->engine().model().config;
  const bool npy = shape.call->api().options.routes_format == RoutesFormat::kNpy;
  return (npy ? NpyRoutes : PrimeRlRoutes)(config, completion, shape.first_route);
}

}  // namespace lockstep::http::vllm
