// OpenAI's /v1/completions, with vLLM's additions.

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "server/http/routes.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::vllm {
namespace {

using std::operator""sv;

int64_t CharactersIn(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// OpenAI's four parallel lists.
struct LogProbLists {
  JsonList tokens, token_logprobs, top_logprobs, text_offset;
  int64_t offset = 0;  // the characters of earlier tokens

  void AddFirst(const Shape& shape, int32_t token) { Append(shape.Spell(token), "null", "null"); }

  // `from` is a Completion or a ScoreResponse.
  template <typename Message>
  void Add(const Shape& shape, int32_t token, const Message& from, int row) {
    const std::string text = shape.Spell(token), logprob = JsonFloat(Finite(from.logprobs(row)));
    std::string top = absl::StrCat("{", JsonQuoted(text), ":", logprob);
    absl::flat_hash_set<std::string> keys = {text};
    for (const auto& [other, value] : Top(from, row, shape.request.top_logprobs())) {
      const auto [key, is_new] = keys.insert(shape.Spell(other));
      if (is_new) absl::StrAppend(&top, ",", JsonQuoted(*key), ":", JsonFloat(value));
    }
    Append(text, logprob, top + "}");
  }

  void Append(const std::string& text, const std::string& logprob, const std::string& top) {
    tokens.Add(JsonQuoted(text));
    token_logprobs.Add(logprob);
    top_logprobs.Add(top);
    text_offset.Add(offset);
    offset += CharactersIn(text);
  }

  absl::Cord TextAfter(const LogProbLists& earlier) const {
    return JsonObject()
        .AddText("tokens", Joined(earlier.tokens, tokens))
        .AddText("token_logprobs", Joined(earlier.token_logprobs, token_logprobs))
        .AddText("top_logprobs", Joined(earlier.top_logprobs, top_logprobs))
        .AddText("text_offset", Joined(earlier.text_offset, text_offset))
        .text();
  }
};

// What each of a prompt's choices repeats, as far as the request asks for it.
struct Repeated {
  JsonList token_ids;
  JsonString text;
  LogProbLists logprobs;
  int64_t characters = 0;  // of the tokens in those lists, once they are complete
  PromptLogProbs scores;
};

absl::Cord CompletionEnvelope(const Shape& shape, const JsonList& choices, const Json& usage) {
  return JsonObject()
      .Add("id", shape.request.request_id())
      .Add("object", "text_completion")
      .Add("created", shape.created)
      .Add("model", shape.call->ModelName())
      .AddText("choices", choices.text())
      .Add("usage", usage)
      .text();
}

class CompletionChoice final : public Choice {
 public:
  CompletionChoice(const Prompt& prompt, int index, const Shape& shape, const Repeated& repeated)
      : Choice(prompt, index, shape),
        repeated_(&repeated),
        logprobs_{.offset = repeated.characters} {}

  absl::Cord text() const override {
    JsonString whole = repeated_->text;
    whole.Append(text_);
    const auto stop_token = StopToken(SpanOf(shape().request.sampling().stop_token_ids()));
    JsonObject choice = Begin();
    choice.AddText("text", shape().tokenizer() != nullptr ? whole.text() : absl::Cord())
        .Add("stop_reason", stop_token ? Json(*stop_token) : OrNull(stop_string()))
        .AddText("logprobs",
                 shape().logprobs ? logprobs_.TextAfter(repeated_->logprobs) : absl::Cord())
        .AddText("prompt_logprobs", repeated_->scores.text());
    if (!prompt().scored_by.is_null()) choice.Add("prompt_logprobs_weights", prompt().scored_by);
    if (shape().token_ids) {
      const JsonList& ids = repeated_->token_ids;
      choice.AddText("token_ids", token_ids())
          .AddText("prompt_token_ids", ids.empty() ? absl::Cord() : ids.text());
    }
    if (!shape().request.omit_kept_token_ids()) choice.AddText("sampling_mask", masks());
    if (shape().request.return_routed_experts()) choice.AddText("routed_experts", routes());
    return choice.text();
  }

  absl::Cord TakeEvent() override {
    static const Repeated kNothing;
    JsonList choices;
    choices.AddText(text());
    ClearLists();
    repeated_ = &kNothing;
    text_ = {};
    logprobs_ = {.offset = logprobs_.offset};
    return CompletionEnvelope(shape(), choices, nullptr);
  }

 private:
  void AddToLists(const v1::Completion& delta) override {
    Choice::AddToLists(delta);
    text_.Append(delta.text());
    for (int i = 0; shape().logprobs && i < delta.token_ids_size(); ++i) {
      logprobs_.Add(shape(), delta.token_ids(i), delta, i);
    }
  }

  const Repeated* repeated_;
  JsonString text_;
  LogProbLists logprobs_;
};

class CompletionsFormat final : public ReplyFormat {
 public:
  CompletionsFormat(Shape shape, size_t prompts) : shape_(std::move(shape)), repeated_(prompts) {}

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    const int64_t id_bytes = shape_.token_ids ? std::ssize("0,"sv) : 0;
    // Each sample's first event repeats its prompt, and one message may begin them all.
    if (shape_.stream) return prompt_tokens * id_bytes;
    const v1::GenerateRequest& request = shape_.request;
    const int64_t rows = shape_.logprobs ? tokens + (shape_.echo ? prompt_tokens : 0) : 0;
    // Tokens that are spelled alike share an entry.
    const int64_t top = shape_.spell_ids ? request.top_logprobs() : 0;
    return (prompt_tokens + tokens) * id_bytes + rows * std::ssize(R"("",0.0,null,0,)"sv) +
           std::max<int64_t>(rows - 1, 0) * top * std::ssize(R"("token_id:0":0.0,)"sv) +
           PromptLogProbs::LeastBytes(shape_, prompt_tokens) +
           (request.return_routed_experts() ? shape_.Routes().LeastBytes(prompt_tokens + tokens)
                                            : 0);
  }

  void AddPrompt(const Prompt& prompt) override {
    Repeated& repeated = repeated_[prompt.index];
    for (const int32_t token : prompt.token_ids) {
      if (shape_.token_ids) repeated.token_ids.Add(token);
      if (shape_.echo && shape_.logprobs) repeated.characters += CharactersIn(shape_.Spell(token));
    }
    if (shape_.echo && shape_.tokenizer() != nullptr) {
      const bool skip = !shape_.request.sampling().keep_special_tokens();
      repeated.text.Append(shape_.tokenizer()->Decode(prompt.token_ids, skip));
    }
  }

  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    Repeated& repeated = repeated_[prompt.index];
    repeated.scores.Add(shape_, prompt, scores);
    if (!shape_.echo || !shape_.logprobs) return;
    if (prompt.scored == 0) repeated.logprobs.AddFirst(shape_, prompt.token_ids[0]);
    for (int row = 0; row < scores.logprobs_size(); ++row) {
      repeated.logprobs.Add(shape_, prompt.token_ids[prompt.scored + row + 1], scores, row);
    }
  }

  std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const override {
    return std::make_unique<CompletionChoice>(prompt, index, shape_, repeated_[prompt.index]);
  }

  absl::Cord Reply(const JsonList& samples, const TokenCounts& counts) const override {
    return CompletionEnvelope(shape_, samples, Usage(counts));
  }

  absl::Cord LastEvent(const TokenCounts& counts) const override {
    return shape_.streams_usage ? Reply({}, counts) : absl::Cord();
  }

 private:
  const Shape shape_;
  std::vector<Repeated> repeated_;  // by prompt
};

}  // namespace

absl::Status Completions(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  ReadPrompts(body, "prompt", batch);
  LS_ASSIGN_OR_RETURN(Shape shape, ReadRequest(call, body, /*masks_by_default=*/false, batch));
  if (!body.Has("max_tokens")) batch.shared.mutable_sampling()->set_max_tokens(16);
  shape.echo = body.Get("echo", false);
  shape.token_ids = body.Get("return_token_ids", false);
  shape.spell_ids = body.Get("return_tokens_as_token_ids", false);
  const v1::SamplingParams& sampling = shape.request.sampling();
  if (shape.echo && shape.logprobs) {
    batch.shared.set_prompt_logprobs(
        std::max(shape.prompt_logprobs.value_or(0), shape.request.top_logprobs()));
  }
  if (std::ranges::any_of(batch.prompts, [](const auto& each) { return !each.prompt().empty(); })) {
    body.Only("add_special_tokens", true);
  }
  body.Ignore({"add_special_tokens"});
  body.Only("best_of", sampling.n());
  body.Only("length_penalty", 1);
  body.Only("response_format", {{"type", "text"}});
  body.OnlyOff({"suffix"});
  body.Ignore({"return_weight_versions"});  // They always are.
  return RunBatch(call, batch,
                  std::make_unique<CompletionsFormat>(std::move(shape), batch.prompts.size()));
}

}  // namespace lockstep::http::vllm
