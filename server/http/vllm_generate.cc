// vLLM's /inference/v1/generate: tokens in and out.

#include "base/status.h"
#include "server/http/routes.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::vllm {
namespace {

using std::operator""sv;

// The members of an entry, with both of the spellings that vLLM has had.
std::string TokenEntry(int32_t token, float logprob, const std::string& rank) {
  return absl::StrCat(R"("token":"token_id:)", token, R"(","token_id":)", token, R"(,"logprob":)",
                      JsonFloat(logprob), R"(,"rank":)", rank);
}

// The sampled token is also the first of its top_logprobs. Outside the likeliest it has no rank.
std::string ContentEntry(const v1::Completion& delta, int row, int top) {
  const int32_t sampled = delta.token_ids(row);
  std::string others, own_rank = "null";
  for (int rank = 1; const auto& [token, logprob] : Top(delta, row, top)) {
    if (token == sampled) {
      own_rank = absl::StrCat(rank);
    } else {
      absl::StrAppend(&others, ",{", TokenEntry(token, logprob, absl::StrCat(rank)), "}");
    }
    ++rank;
  }
  const std::string own = TokenEntry(sampled, delta.logprobs(row), own_rank);
  return absl::StrCat("{", own, R"(,"top_logprobs":[{)", own, "}", others, "]}");
}

// What a reply tells of its one prompt. A stream has it in the first event of choice 0.
struct PromptFields {
  JsonList token_ids;
  PromptLogProbs scores;

  void Write(const Prompt& prompt, JsonObject& reply) const {
    reply.AddText("prompt_logprobs", scores.text());
    if (!prompt.scored_by.is_null()) reply.Add("prompt_logprobs_weights", prompt.scored_by);
    if (!token_ids.empty()) reply.AddText("prompt_token_ids", token_ids.text());
  }
};

JsonObject TokensEnvelope(const Shape& shape, const JsonList& choices, const Json& usage) {
  return JsonObject()
      .Add("request_id", shape.request.request_id())
      .Add("created", shape.created)
      .Add("model", shape.call->ModelName())
      .AddText("choices", choices.text())
      .Add("usage", usage);
}

class TokenChoice final : public Choice {
 public:
  TokenChoice(const Prompt& prompt, int index, const Shape& shape, const PromptFields* fields)
      : Choice(prompt, index, shape), fields_(fields) {}

  absl::Cord text() const override {
    const absl::Cord logprobs =
        shape().logprobs ? JsonObject().AddText("content", content_.text()).text() : absl::Cord();
    return Begin()
        .AddText("token_ids", token_ids())
        .AddText("logprobs", logprobs)
        .AddText("sampling_mask", masks())
        .AddText("routed_experts", routes())
        .text();
  }

  absl::Cord TakeEvent() override {
    JsonList choices;
    choices.AddText(text());
    ClearLists();
    content_ = {};
    JsonObject event = TokensEnvelope(shape(), choices, EventUsage());
    if (fields_ != nullptr) std::exchange(fields_, nullptr)->Write(prompt(), event);
    return event.text();
  }

 private:
  void AddToLists(const v1::Completion& delta) override {
    Choice::AddToLists(delta);
    for (int i = 0; shape().logprobs && i < delta.token_ids_size(); ++i) {
      content_.Add(ContentEntry(delta, i, shape().request.top_logprobs()));
    }
  }

  const PromptFields* fields_;  // until they have been streamed
  JsonList content_;
};

class TokensFormat final : public ReplyFormat {
 public:
  explicit TokensFormat(Shape shape) : shape_(std::move(shape)) {}

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    if (shape_.stream) return 0;
    const v1::GenerateRequest& request = shape_.request;
    const int64_t entries =
        shape_.logprobs ? tokens * (1 + std::max(request.top_logprobs(), 1)) : 0;
    return tokens * std::ssize("0,"sv) + entries * std::ssize(TokenEntry(0, 0, "1")) +
           PromptLogProbs::LeastBytes(shape_, prompt_tokens) / std::max(request.sampling().n(), 1) +
           (request.return_routed_experts() ? shape_.Routes().LeastBytes(prompt_tokens + tokens)
                                            : 0);
  }

  void AddPrompt(const Prompt& prompt) override {
    prompt_ = &prompt;
    if (!shape_.token_ids) return;
    for (const int32_t token : prompt.token_ids) fields_.token_ids.Add(token);
  }

  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    fields_.scores.Add(shape_, prompt, scores);
  }

  std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const override {
    return std::make_unique<TokenChoice>(prompt, index, shape_, index == 0 ? &fields_ : nullptr);
  }

  absl::Cord Reply(const JsonList& samples, const TokenCounts& counts) const override {
    JsonObject reply = TokensEnvelope(shape_, samples, Usage(counts));
    fields_.Write(*prompt_, reply);
    return reply.text();
  }

  absl::Cord LastEvent(const TokenCounts& counts) const override {
    return shape_.streams_usage ? TokensEnvelope(shape_, {}, Usage(counts)).text() : absl::Cord();
  }

 private:
  const Shape shape_;
  const Prompt* prompt_ = nullptr;  // the route takes only one
  PromptFields fields_;
};

}  // namespace

absl::Status GenerateTokens(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  if (const auto ids = body.Require<std::vector<int32_t>>("token_ids"); ids.empty()) {
    body.Refuse("token_ids", "the prompt is empty");
  } else {
    batch.prompts.emplace_back().mutable_prompt_token_ids()->Add(ids.begin(), ids.end());
  }
  call.names().Rename("prompt_token_ids", "token_ids");
  const Fields sampling = body.Section("sampling_params");
  call.names().Rename("top_logprobs", sampling.Path("logprobs"));
  // TRL and prime-rl expect the kept sets here, and send no field to ask for them.
  const RouteOptions route{.logprobs = ReadTopCount(sampling, "logprobs"),
                           .masks_by_default = true};
  LS_ASSIGN_OR_RETURN(Shape shape, ReadRequest(call, sampling, route, batch));
  sampling.Ignore({"return_token_ids"});  // prime-rl sends it here, where vLLM does not read it.
  body.Only("output_mode", "tokens");
  body.OnlyOff({"features", "content_parts", "return_prompt_features"});
  // They matter only to structured outputs, and to routes and modes that render.
  body.Ignore({"reasoning_ended", "reasoning_parser_kwargs", "parse_context", "token_offsets"});
  return RunBatch(call, batch, std::make_unique<TokensFormat>(std::move(shape)));
}

}  // namespace lockstep::http::vllm
