// vLLM's /inference/v1/generate: tokens in and out.

#include "base/status.h"
#include "server/http/routes.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::vllm {
namespace {

using std::operator""sv;

// The members of an entry, with both of the spellings that vLLM has had.
std::string TokenEntry(int32_t token, float logprob) {
  return absl::StrCat(R"("token":"token_id:)", token, R"(","token_id":)", token, R"(,"logprob":)",
                      JsonFloat(logprob));
}

JsonObject TokensEnvelope(const Shape& shape, const JsonList& choices, const Json& usage) {
  return JsonObject()
      .Add("request_id", shape.request.request_id())
      .AddText("choices", choices.text())
      .Add("usage", usage);
}

class TokenChoice final : public Choice {
 public:
  using Choice::Choice;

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
    return TokensEnvelope(shape(), choices, nullptr).text();
  }

 private:
  void AddToLists(const v1::Completion& delta) override {
    Choice::AddToLists(delta);
    for (int i = 0; shape().logprobs && i < delta.token_ids_size(); ++i) {
      std::string top;
      for (const auto& [token, logprob] : Top(delta, i, shape().request.top_logprobs())) {
        absl::StrAppend(&top, top.empty() ? "{" : ",{", TokenEntry(token, logprob), "}");
      }
      content_.Add("{", TokenEntry(delta.token_ids(i), delta.logprobs(i)), R"(,"top_logprobs":[)",
                   top, "]}");
    }
  }

  JsonList content_;
};

class TokensFormat final : public ReplyFormat {
 public:
  explicit TokensFormat(Shape shape) : shape_(std::move(shape)) {}

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    if (shape_.stream) return 0;
    const v1::GenerateRequest& request = shape_.request;
    const int64_t entries = shape_.logprobs ? tokens * (1 + request.top_logprobs()) : 0;
    return tokens * std::ssize("0,"sv) + entries * std::ssize(TokenEntry(0, 0)) +
           PromptLogProbs::LeastBytes(shape_, prompt_tokens) / std::max(request.sampling().n(), 1) +
           (request.return_routed_experts() ? shape_.Routes().LeastBytes(prompt_tokens + tokens)
                                            : 0);
  }

  void AddPrompt(const Prompt& prompt) override { prompt_ = &prompt; }
  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    scores_.Add(shape_, prompt, scores);
  }

  std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const override {
    return std::make_unique<TokenChoice>(prompt, index, shape_);
  }

  absl::Cord Reply(const JsonList& samples, const TokenCounts& counts) const override {
    JsonObject reply = TokensEnvelope(shape_, samples, Usage(counts));
    reply.AddText("prompt_logprobs", scores_.text());
    if (!prompt_->scored_by.is_null()) reply.Add("prompt_logprobs_weights", prompt_->scored_by);
    return reply.text();
  }

  absl::Cord LastEvent(const TokenCounts& counts) const override {
    return shape_.streams_usage ? TokensEnvelope(shape_, {}, Usage(counts)).text() : absl::Cord();
  }

 private:
  const Shape shape_;
  const Prompt* prompt_ = nullptr;  // the route takes only one
  PromptLogProbs scores_;
};

}  // namespace

absl::Status GenerateTokens(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  const auto ids = body.Require<std::vector<int32_t>>("token_ids");
  if (ids.empty()) body.Refuse("token_ids", "the prompt is empty");
  batch.prompts.emplace_back().mutable_prompt_token_ids()->Add(ids.begin(), ids.end());
  const Fields sampling = body.Section("sampling_params");
  // TRL and prime-rl expect the kept sets here, and send no field to ask for them.
  LS_ASSIGN_OR_RETURN(Shape shape, ReadRequest(call, sampling, /*masks_by_default=*/true, batch));
  sampling.Ignore({"return_token_ids"});  // prime-rl sends it, and they always are.
  body.OnlyOff({"features", "kv_transfer_params"});
  shape.first_route = sampling.Get("routed_experts_prompt_start", 0);
  if (shape.first_route < 0 || shape.first_route > std::ssize(ids)) {
    sampling.Refuse("routed_experts_prompt_start", absl::StrCat("expected 0 to ", ids.size()));
  }
  if (shape.stream && shape.first_route > 0 && shape.request.return_routed_experts()) {
    sampling.Refuse("routed_experts_prompt_start", "it cannot be streamed");
  }
  return RunBatch(call, batch, std::make_unique<TokensFormat>(std::move(shape)));
}

}  // namespace lockstep::http::vllm
