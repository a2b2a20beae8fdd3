// What vLLM's generating routes read alike, and the parts that their replies share.
#pragma once

#include <ctime>

#include "server/http/batch.h"
#include "server/http/routed_experts.h"
#include "server/http/token_speller.h"

namespace lockstep::http::vllm {

// What a reply needs to know of its request.
struct Shape {
  const Call* call = nullptr;
  v1::GenerateRequest request;
  bool stream = false;
  bool streams_usage = false;    // A stream ends with the counts of its tokens.
  bool usage_in_events = false;  // and each event has those of its choice.
  bool logprobs = false;
  std::optional<int> prompt_logprobs;
  bool token_ids = false;
  bool spell_ids = false;  // where a token's text would stand
  int first_route = 0;     // the row that routed experts start from
  int64_t created = std::time(nullptr);

  const Tokenizer* tokenizer() const { return call->engine().model().tokenizer.get(); }
  TokenSpeller Speller() const { return TokenSpeller(spell_ids ? nullptr : tokenizer()); }
  RoutedExperts Routes() const;
};

// What a route settles for itself.
struct RouteOptions {
  std::optional<int> logprobs;  // how many of the likeliest tokens go with them; nothing for none
  const char* id_prefix = "cmpl-";
  bool any_model = false;         // The name in `model` is not checked.
  bool masks_by_default = false;  // The kept sets of processed log-probs come without being asked.
};

// `fields` holds vLLM's SamplingParams. Errors name them as the caller did, and a route adds to
// Call::names() those that it reads itself: "prompt_token_ids", and "top_logprobs" if it differs.
absl::StatusOr<Shape> ReadRequest(Call& call, const Fields& fields, const RouteOptions& route,
                                  Batch& batch);
// The same with the body as `fields`, and all else that completions and chats have in common but
// for `echo` and `add_special_tokens`, which differ in meaning and in default.
absl::StatusOr<Shape> ReadOpenAiRequest(Call& call, const RouteOptions& route, Batch& batch);
// Such as `logprobs` outside chats.
std::optional<int> ReadTopCount(const Fields& fields, const std::string& key);

inline Json OrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

// JSON has no infinity, and this is what vLLM writes for it.
inline float Finite(float logprob) { return logprob == -kInfinity ? -9999.0f : logprob; }

// The first `count` of the likeliest tokens in a row of a Completion or of a ScoreResponse.
template <typename Message>
std::vector<std::pair<int32_t, float>> Top(const Message& from, int row, int count) {
  const int first = row * (from.top_logprobs_size() / from.logprobs_size());
  std::vector<std::pair<int32_t, float>> tokens;
  for (int i = first; i < first + count; ++i) {
    tokens.emplace_back(from.top_token_ids(i), Finite(from.top_logprobs(i)));
  }
  return tokens;
}

// For each position, a map from ids to log-probs and ranks. The prompt's own token comes first.
class PromptLogProbs {
 public:
  // As ReplyFormat::AddScores. It does nothing unless the request asks for prompt_logprobs.
  void Add(const Shape& shape, const Prompt& prompt, const v1::ScoreResponse& scores);
  // Empty if there are none.
  absl::Cord text() const { return positions_.empty() ? absl::Cord() : positions_.text(); }
  static int64_t LeastBytes(const Shape& shape, int64_t prompt_tokens);

 private:
  JsonList positions_;
  std::optional<TokenSpeller> speller_;
};

// What a choice has on every route. In a stream, each event holds only what is new.
class Choice : public Sample {
 public:
  Choice(const Prompt& prompt, int index, const Shape& shape)
      : Sample(prompt, index), shape_(shape), routes_(shape.Routes()) {}

 protected:
  void AddToLists(const v1::Completion& delta) override;
  void ClearLists();
  // Its index, its finish and stop reasons, and once it has ended its weights.
  JsonObject Begin() const { return Begin(finish_reason()); }
  JsonObject Begin(const std::string& reason) const;
  // The stop string or the one of stop_token_ids that ended it, or null.
  Json StopReason() const;
  // The `usage` of a stream's event, which is null unless the request asks for it.
  Json EventUsage() const;

  const Shape& shape() const { return shape_; }
  absl::Cord token_ids() const { return token_ids_.text(); }
  // These two are empty if there are none.
  absl::Cord masks() const { return masks_.empty() ? absl::Cord() : masks_.text(); }
  absl::Cord routes() const { return routes_.text(); }

 private:
  const Shape& shape_;
  JsonList token_ids_, masks_;
  RoutedExperts routes_;
};

Json Usage(const TokenCounts& counts);

}  // namespace lockstep::http::vllm
