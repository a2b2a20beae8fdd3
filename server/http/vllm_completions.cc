// OpenAI's /v1/completions, with vLLM's additions.

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "server/http/context.h"
#include "server/http/routes.h"
#include "server/http/shared_fields.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::vllm {
namespace {

using std::operator""sv;

constexpr int kDefaultTokens = 16;

int64_t CharactersIn(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// OpenAI's four parallel lists.
struct LogProbLists {
  TokenSpeller speller;
  int64_t offset = 0;  // the characters of earlier tokens
  JsonList tokens, token_logprobs, top_logprobs, text_offset;

  void AddFirst(int32_t token) { Append(speller.Push(token), "null", "null"); }

  // `from` is a Completion or a ScoreResponse. Tokens that are spelled alike share an entry, which
  // has the highest of their log-probs.
  template <typename Message>
  void Add(int32_t token, const Message& from, int row, int top) {
    const std::string text = speller.Peek(token);
    const float logprob = Finite(from.logprobs(row));
    float best = logprob;
    std::string others;
    absl::flat_hash_set<std::string> keys = {text};
    for (const auto& [other, value] : Top(from, row, top)) {
      const auto [key, is_new] = keys.insert(speller.Peek(other));
      if (is_new) absl::StrAppend(&others, ",", JsonQuoted(*key), ":", JsonFloat(value));
      if (*key == text) best = std::max(best, value);
    }
    speller.Push(token);
    Append(text, JsonFloat(logprob),
           absl::StrCat("{", JsonQuoted(text), ":", JsonFloat(best), others, "}"));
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
  LogProbLists logprobs{TokenSpeller(nullptr)};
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
        logprobs_{shape.Speller(), repeated.characters} {}

  absl::Cord text() const override {
    JsonString whole = repeated_->text;
    whole.Append(text_);
    JsonObject choice = Begin();
    choice.AddText("text", shape().tokenizer() != nullptr ? whole.text() : absl::Cord())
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
    logprobs_ = {logprobs_.speller, logprobs_.offset};
    return CompletionEnvelope(shape(), choices, EventUsage());
  }

 private:
  void AddToLists(const v1::Completion& delta) override {
    Choice::AddToLists(delta);
    text_.Append(delta.text());
    for (int i = 0; shape().logprobs && i < delta.token_ids_size(); ++i) {
      logprobs_.Add(delta.token_ids(i), delta, i, shape().request.top_logprobs());
    }
  }

  const Repeated* repeated_;
  JsonString text_;
  LogProbLists logprobs_;
};

class CompletionsFormat final : public ReplyFormat {
 public:
  CompletionsFormat(Shape shape, const Batch& batch, bool echo)
      : shape_(std::move(shape)), echo_(echo), repeated_(batch.prompts.size()) {
    if (!echo || batch.truncation) return;
    for (const v1::GenerateRequest& prompt : batch.prompts) texts_.push_back(prompt.prompt());
  }

  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const override {
    const int64_t id_bytes = shape_.token_ids ? std::ssize("0,"sv) : 0;
    // Each sample's first event repeats its prompt, and one message may begin them all.
    if (shape_.stream) return prompt_tokens * id_bytes;
    const v1::GenerateRequest& request = shape_.request;
    const int64_t rows = shape_.logprobs ? tokens + (echo_ ? prompt_tokens : 0) : 0;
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
    if (shape_.token_ids) {
      for (const int32_t token : prompt.token_ids) repeated.token_ids.Add(token);
    }
    if (!echo_) return;
    if (!texts_.empty() && !texts_[prompt.index].empty()) {
      repeated.text.Append(std::exchange(texts_[prompt.index], {}));
    } else if (const Tokenizer* tokenizer = shape_.tokenizer()) {
      repeated.text.Append(tokenizer->Decode(prompt.token_ids, /*skip_special_tokens=*/false));
    }
    if (!shape_.logprobs) return;
    TokenSpeller speller = repeated.logprobs.speller = shape_.Speller();
    for (const int32_t id : prompt.token_ids) repeated.characters += CharactersIn(speller.Push(id));
  }

  void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) override {
    Repeated& repeated = repeated_[prompt.index];
    repeated.scores.Add(shape_, prompt, scores);
    if (!echo_ || !shape_.logprobs) return;
    if (prompt.scored == 0) repeated.logprobs.AddFirst(prompt.token_ids[0]);
    for (int row = 0; row < scores.logprobs_size(); ++row) {
      repeated.logprobs.Add(prompt.token_ids[prompt.scored + row + 1], scores, row,
                            shape_.request.top_logprobs());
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
  const bool echo_;
  std::vector<std::string> texts_;  // to echo, by prompt. Token ids have an empty one.
  std::vector<Repeated> repeated_;  // by prompt
};

}  // namespace

absl::Status Completions(Call& call) {
  const Fields& body = call.body();
  Batch batch;
  ReadPrompts(call, "prompt", batch);
  const std::optional<int> top = ReadTopCount(body, "logprobs");
  call.names().Rename("top_logprobs", "logprobs");
  LS_ASSIGN_OR_RETURN(Shape shape, ReadOpenAiRequest(call, {.logprobs = top}, batch));
  batch.add_special_tokens = body.Get("add_special_tokens", true);
  if (!batch.shared.sampling().has_max_tokens()) {
    batch.shared.mutable_sampling()->set_max_tokens(kDefaultTokens);
  } else if (!batch.truncation) {
    batch.checks.emplace_back(
        [&call](int, const auto& request) { return CheckRoomAsOpenAi(call, request); });
  }
  const bool echo = body.Get("echo", false);
  if (echo && top) {
    batch.shared.set_prompt_logprobs(std::max(shape.prompt_logprobs.value_or(0), *top));
    // With token ids the prompt is not repeated, and its log-probs stand apart.
    if (shape.token_ids && !shape.prompt_logprobs) shape.prompt_logprobs = top;
  }
  body.Only("best_of", shape.request.sampling().n());
  body.OnlyOff({"suffix", "prompt_embeds"});
  const bool repeats = echo && !shape.token_ids;
  return RunBatch(call, batch,
                  std::make_unique<CompletionsFormat>(std::move(shape), batch, repeats));
}

}  // namespace lockstep::http::vllm
