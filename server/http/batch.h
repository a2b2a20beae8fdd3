// What the generating routes share: reading prompts and sampling fields, and running several
// prompts as one request.
#pragma once

#include <optional>
#include <vector>

#include "server/http/call.h"

namespace lockstep::http {

struct Batch {
  v1::GenerateRequest shared;                // all but the prompt
  std::vector<v1::GenerateRequest> prompts;  // each with that alone
  // If it is set the prompts are scored too, with that many top_logprobs. max_tokens may then be 0.
  std::optional<int> score_top;
};

struct Result {
  v1::GenerateResponse sampled;
  v1::ScoreResponse scored;  // empty if a sample was aborted

  bool is_scored() const { return scored.logprobs_size() + 1 == sampled.prompt_token_ids_size(); }
};

// A text or a list of token ids, or a list of either. True if it was one alone.
bool ReadPrompts(const Fields& fields, const std::string& key, Batch& batch);
// The fields that SGLang and vLLM name alike, and mean alike.
void ReadSharedSampling(const Fields& fields, v1::SamplingParams& sampling);

// Replies with what `translate` makes of the results.
absl::Status RunBatch(Call& call, Batch batch,
                      std::function<Json(const std::vector<Result>&)> translate);
// Sends the events that `translate` makes of each prompt's messages, and then those of `last`.
absl::Status StreamBatch(
    Call& call, const Batch& batch,
    const std::function<std::string(int prompt, const v1::GenerateResponse&)>& translate,
    const std::function<std::string()>& last);

absl::Status CheckReplySize(const Call& call, int64_t bytes);
std::string NewRequestId();

// The token that ended a sample, if it is one of the candidates.
std::optional<int32_t> StopToken(const v1::Completion& completion,
                                 const google::protobuf::RepeatedField<int32_t>& candidates);

}  // namespace lockstep::http
