// What vLLM's two generating routes read alike, and the parts that their replies share.
#pragma once

#include <ctime>

#include "server/http/batch.h"

namespace lockstep::http::vllm {

// What a reply needs to know of its request.
struct Shape {
  const Call* call = nullptr;
  v1::GenerateRequest request;
  bool logprobs = false;
  std::optional<int> prompt_logprobs;
  bool echo = false;
  bool token_ids = false;
  bool spell_ids = false;  // where a token's text would stand
  int first_route = 0;     // the row that routed experts start from
  int64_t created = std::time(nullptr);

  const Tokenizer* tokenizer() const { return call->engine().model().tokenizer.get(); }
  std::string Spell(int32_t token) const {
    if (spell_ids || tokenizer() == nullptr) return absl::StrCat("token_id:", token);
    return tokenizer()->Decode({&token, 1}, /*skip_special_tokens=*/false);
  }
};

// `fields` holds vLLM's SamplingParams, which one route has at its top level.
absl::StatusOr<Shape> ReadRequest(const Call& call, const Fields& fields, Batch& batch);

// Whether a stream is to end with the counts of its tokens.
bool StreamsUsage(const Fields& body);

inline Json OrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

// JSON has no infinity, and this is what vLLM writes for it.
inline float Finite(float logprob) { return logprob == -kInfinity ? -9999.0f : logprob; }

// The likeliest tokens of a row of a Completion or of a ScoreResponse.
template <typename Message>
std::vector<std::pair<int32_t, float>> Top(const Message& from, int row) {
  const int top = from.top_logprobs_size() / from.logprobs_size();
  std::vector<std::pair<int32_t, float>> tokens;
  for (int i = row * top; i < (row + 1) * top; ++i) {
    tokens.emplace_back(from.top_token_ids(i), Finite(from.top_logprobs(i)));
  }
  return tokens;
}

// The prompt's own token comes first. Outside the top k it is given the rank k + 1, which is a
// lower bound.
Json PromptLogProbs(const Shape& shape, const Result& result);

// Null if there are none.
Json Routes(const Shape& shape, const v1::Completion& completion);

struct Counts {
  int64_t prompt = 0, completion = 0, cached = 0;

  void Add(const v1::GenerateResponse& response) {
    prompt += response.prompt_token_ids_size();
    cached += response.cached_tokens();
    for (const v1::Completion& each : response.completions()) completion += each.token_ids_size();
  }
  Json json() const {
    return {{"prompt_tokens", prompt},
            {"completion_tokens", completion},
            {"total_tokens", prompt + completion},
            {"prompt_tokens_details", {{"cached_tokens", cached}}}};
  }
};

}  // namespace lockstep::http::vllm
