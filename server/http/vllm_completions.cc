// OpenAI's /v1/completions, with vLLM's additions.

#include <map>

#include "base/status.h"
#include "server/http/routes.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::vllm {
namespace {

// OpenAI's four parallel lists. `offset` counts the characters of earlier tokens.
class LogProbLists {
 public:
  LogProbLists(const Shape& shape, int64_t& offset) : shape_(shape), offset_(offset) {}

  void AddFirst(int32_t token) { Append(token, nullptr, nullptr); }
  template <typename Message>
  void Add(int32_t token, const Message& from, int row) {
    auto tokens = Top(from, row);
    tokens.resize(shape_.request.top_logprobs());
    Json top = {{shape_.Spell(token), from.logprobs(row)}};
    for (const auto& [other, logprob] : tokens) top.emplace(shape_.Spell(other), logprob);
    Append(token, from.logprobs(row), std::move(top));
  }
  Json Take() { return std::move(lists_); }

 private:
  void Append(int32_t token, Json logprob, Json top) {
    const std::string text = shape_.Spell(token);
    lists_["tokens"].push_back(text);
    lists_["token_logprobs"].push_back(std::move(logprob));
    lists_["top_logprobs"].push_back(std::move(top));
    lists_["text_offset"].push_back(offset_);
    offset_ += std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
  }

  const Shape& shape_;
  int64_t& offset_;
  Json lists_ = {{"tokens", Json::array()},
                 {"token_logprobs", Json::array()},
                 {"top_logprobs", Json::array()},
                 {"text_offset", Json::array()}};
};

// A whole sample, or in a stream what is new of one.
Json Choice(const Shape& shape, int prompt_index, const Result& result,
            const v1::Completion& completion, int64_t& offset) {
  const auto& prompt = result.sampled.prompt_token_ids();
  Json choice = {{"index", prompt_index * shape.request.sampling().n() + completion.index()},
                 {"text", completion.text()},
                 {"finish_reason", OrNull(completion.finish_reason())},
                 {"stop_reason", OrNull(completion.stop_string())},
                 {"logprobs", nullptr},
                 {"prompt_logprobs", PromptLogProbs(shape, result)}};
  if (const auto token = StopToken(completion, shape.request.sampling().stop_token_ids())) {
    choice["stop_reason"] = *token;
  }
  if (shape.echo && shape.tokenizer() != nullptr) {
    const bool skip = !shape.request.sampling().keep_special_tokens();
    choice["text"] = shape.tokenizer()->Decode(std::span(prompt.data(), prompt.size()), skip) +
                     completion.text();
  }
  if (shape.token_ids) {
    choice["token_ids"] = completion.token_ids();
    choice["prompt_token_ids"] = prompt.empty() ? Json() : Json(prompt);
  }
  if (shape.request.return_routed_experts()) {
    choice["routed_experts"] = Routes(shape, completion);
  }
  if (!shape.logprobs) return choice;
  LogProbLists lists(shape, offset);
  for (int i = 0; shape.echo && result.is_scored() && i < prompt.size(); ++i) {
    i == 0 ? lists.AddFirst(prompt[i]) : lists.Add(prompt[i], result.scored, i - 1);
  }
  for (int i = 0; i < completion.token_ids_size(); ++i) {
    lists.Add(completion.token_ids(i), completion, i);
  }
  choice["logprobs"] = lists.Take();
  return choice;
}

Json CompletionEnvelope(const Shape& shape, Json choices, Json usage) {
  return {{"id", shape.request.request_id()}, {"object", "text_completion"},
          {"created", shape.created},         {"model", shape.call->ModelName()},
          {"choices", std::move(choices)},    {"usage", std::move(usage)}};
}

absl::Status StreamCompletions(Call& call, const Batch& batch, const Shape& shape, bool usage) {
  struct SoFar {
    Counts counts;
    std::map<std::pair<int, int>, int64_t> offsets;  // of the samples that have begun
    std::map<int, Result> prompts;
  };
  // Each sample's first event repeats its prompt, and one message may begin them all.
  for (const v1::GenerateRequest& prompt : batch.prompts) {
    const int64_t tokens = std::ssize(prompt.prompt()) + prompt.prompt_token_ids_size();
    if (!shape.token_ids && !shape.echo) break;
    LS_RETURN_IF_ERROR(CheckReplySize(call, 6 * tokens * shape.request.sampling().n()));
  }
  const auto so_far = std::make_shared<SoFar>();
  const auto translate = [shape, so_far](int prompt, const v1::GenerateResponse& response) {
    so_far->counts.Add(response);
    if (!response.prompt_token_ids().empty()) so_far->prompts[prompt].sampled = response;
    const Result no_prompt;
    std::string events;
    for (const v1::Completion& delta : response.completions()) {
      const auto [offset, first] = so_far->offsets.try_emplace({prompt, delta.index()});
      const Result& result = first ? so_far->prompts[prompt] : no_prompt;
      events += Event(CompletionEnvelope(
          shape, Json::array({Choice(shape, prompt, result, delta, offset->second)}), nullptr));
    }
    return events;
  };
  return StreamBatch(call, batch, translate, [shape, so_far, usage] {
    return usage ? Event(CompletionEnvelope(shape, Json::array(), so_far->counts.json())) : "";
  });
}

}  // namespace

absl::Status Completions(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  ReadPrompts(body, "prompt", batch);
  LS_ASSIGN_OR_RETURN(Shape shape, ReadRequest(call, body, batch));
  if (!body.Has("max_tokens")) batch.shared.mutable_sampling()->set_max_tokens(16);
  shape.echo = body.Get("echo", false);
  shape.token_ids = body.Get("return_token_ids", false);
  shape.spell_ids = body.Get("return_tokens_as_token_ids", false);
  const v1::SamplingParams& sampling = shape.request.sampling();
  if (shape.echo && (shape.logprobs || (sampling.has_max_tokens() && sampling.max_tokens() == 0))) {
    batch.score_top = std::max(batch.score_top.value_or(0), shape.request.top_logprobs());
  }
  if (std::ranges::any_of(batch.prompts, [](const auto& each) { return !each.prompt().empty(); })) {
    body.Only("add_special_tokens", true);
  }
  body.Ignore({"add_special_tokens"});
  body.Only("best_of", sampling.n());
  body.Only("length_penalty", 1);
  body.Only("response_format", {{"type", "text"}});
  body.OnlyOff({"suffix"});
  const bool usage = StreamsUsage(body);

  if (body.Get("stream", false)) return StreamCompletions(call, batch, shape, usage);
  return RunBatch(call, std::move(batch), [shape](const std::vector<Result>& results) {
    Json choices = Json::array();
    Counts counts;
    for (int prompt = 0; const Result& result : results) {
      counts.Add(result.sampled);
      for (const v1::Completion& completion : result.sampled.completions()) {
        int64_t offset = 0;
        choices.push_back(Choice(shape, prompt, result, completion, offset));
      }
      ++prompt;
    }
    return CompletionEnvelope(shape, std::move(choices), counts.json());
  });
}

}  // namespace lockstep::http::vllm
