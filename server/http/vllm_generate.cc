// vLLM's /inference/v1/generate: tokens in and out.

#include "base/status.h"
#include "server/http/routes.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::vllm {
namespace {

// Both of the spellings that vLLM has had.
Json TokenEntry(int32_t token, float logprob) {
  return {{"token", absl::StrCat("token_id:", token)}, {"token_id", token}, {"logprob", logprob}};
}

Json TokenChoice(const Shape& shape, const v1::Completion& completion) {
  Json content = Json::array(), masks;
  auto kept = completion.kept_token_ids().begin();
  for (int i = 0; i < completion.token_ids_size(); ++i) {
    if (!completion.kept_token_ids().empty()) {
      masks.push_back(std::vector<int32_t>(kept, kept + completion.kept_counts(i)));
      kept += completion.kept_counts(i);
    }
    if (!shape.logprobs) continue;
    Json top = Json::array();
    for (const auto& [token, logprob] : Top(completion, i)) {
      top.push_back(TokenEntry(token, logprob));
    }
    content.push_back(TokenEntry(completion.token_ids(i), completion.logprobs(i)));
    content.back()["top_logprobs"] = std::move(top);
  }
  return {{"index", completion.index()},
          {"token_ids", completion.token_ids()},
          {"finish_reason", OrNull(completion.finish_reason())},
          {"logprobs", shape.logprobs ? Json{{"content", std::move(content)}} : Json()},
          {"sampling_mask", std::move(masks)},
          {"routed_experts", Routes(shape, completion)}};
}

Json TokensEnvelope(const Shape& shape, Json choices, Json usage) {
  return {{"request_id", shape.request.request_id()},
          {"choices", std::move(choices)},
          {"usage", std::move(usage)}};
}

absl::Status StreamTokens(Call& call, const Batch& batch, const Shape& shape, bool usage) {
  const auto counts = std::make_shared<Counts>();
  const auto translate = [shape, counts](int, const v1::GenerateResponse& response) {
    counts->Add(response);
    std::string events;
    for (const v1::Completion& delta : response.completions()) {
      events += Event(TokensEnvelope(shape, Json::array({TokenChoice(shape, delta)}), nullptr));
    }
    return events;
  };
  return StreamBatch(call, batch, translate, [shape, counts, usage] {
    return usage ? Event(TokensEnvelope(shape, Json::array(), counts->json())) : "";
  });
}

}  // namespace

absl::Status GenerateTokens(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  const auto ids = body.Require<std::vector<int32_t>>("token_ids");
  if (ids.empty()) body.Refuse("token_ids", "the prompt is empty");
  batch.prompts.emplace_back().mutable_prompt_token_ids()->Add(ids.begin(), ids.end());
  const Fields sampling = body.Section("sampling_params");
  LS_ASSIGN_OR_RETURN(Shape shape, ReadRequest(call, sampling, batch));
  sampling.Ignore({"return_token_ids"});  // prime-rl sends it, and they always are.
  body.OnlyOff({"features", "kv_transfer_params"});
  const bool stream = body.Get("stream", false), usage = StreamsUsage(body);
  shape.first_route = sampling.Get("routed_experts_prompt_start", 0);
  if (shape.first_route < 0 || shape.first_route > std::ssize(ids)) {
    sampling.Refuse("routed_experts_prompt_start", absl::StrCat("expected 0 to ", ids.size()));
  }
  if (stream && shape.first_route > 0 && shape.request.return_routed_experts()) {
    sampling.Refuse("routed_experts_prompt_start", "it cannot be streamed");
  }

  if (stream) return StreamTokens(call, batch, shape, usage);
  return RunBatch(call, std::move(batch), [shape](const std::vector<Result>& results) {
    Json choices = Json::array();
    for (const v1::Completion& completion : results[0].sampled.completions()) {
      choices.push_back(TokenChoice(shape, completion));
    }
    Counts counts;
    counts.Add(results[0].sampled);
    Json reply = TokensEnvelope(shape, std::move(choices), counts.json());
    reply["prompt_logprobs"] = PromptLogProbs(shape, results[0]);
    return reply;
  });
}

}  // namespace lockstep::http::vllm
