// What goes into the engine and what comes out. proto/ documents the fields' meaning.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/models/layers/traced_value.h"
#include "runtime/weights/weight_identity.h"

namespace lockstep {

struct SamplingParams {
  std::optional<int> max_tokens;  // nothing: until the context is full
  int min_tokens = 0;
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  bool repetition_ignores_prompt = false;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::map<int32_t, float> logit_bias;
  std::optional<uint64_t> seed;
  int n = 1;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool keep_special_tokens = false;
  bool keep_stop = false;
  bool trim_after_stop = false;
  bool stop_sees_special_tokens = false;
  bool stop_before_min_tokens = false;
  bool min_tokens_bans_eos = false;
};

enum class LogProbsMode : uint8_t { kTemperature, kRaw, kProcessed };

struct GenerateRequest {
  std::string id;
  std::vector<int32_t> prompt;
  const char* prompt_field = "prompt_token_ids";  // where the caller gave it, for messages
  std::vector<int32_t> output;                    // the tokens so far of a sample that is continued
  SamplingParams sampling;
  LogProbsMode logprobs_mode = LogProbsMode::kTemperature;
  int top_logprobs = 0;
  bool return_routes = false;
  bool return_kept = true;  // in the processed mode
  std::optional<int> prompt_logprobs;
  bool speculate = true;                          // if the daemon does
  std::vector<int32_t> banned_before_min_tokens;  // The engine fills it, in ascending order.
};

struct ScoreRequest {
  std::vector<int32_t> token_ids;
  float temperature = 1;
  bool return_routes = false;
  bool return_logits = false;
  int top_logprobs = 0;
};

struct TraceRequest {
  std::vector<int32_t> token_ids;
  int first_position = 0;
  int decode_tokens = 0;
};

enum class FinishReason : uint8_t { kNone, kStop, kLength, kAbort };

constexpr const char* NameOf(FinishReason reason) {
  constexpr const char* kNames[] = {"", "stop", "length", "abort"};
  return kNames[static_cast<int>(reason)];
}

// Of given tokens. Row i is about token i + 1.
struct Scores {
  std::vector<float> logprobs;
  std::vector<int32_t> top_token_ids;  // [rows, top_logprobs], as is the next
  std::vector<float> top_logprobs;
  std::vector<int32_t> ranks;
  std::vector<float> logits;  // [rows, vocabulary]
};

// One token of one sample, or a whole score or trace.
struct Delta {
  int index = 0;
  uint64_t seed = 0;
  int cached_tokens = 0;
  const WeightIdentity* weights = nullptr;  // null: the same as gave the last delta
  int earlier_tokens = 0;
  int draft_tokens = 0;         // that a step verified; the delta of its first token has them all
  bool draft_accepted = false;  // whether the token equals a draft that the step verified
  std::vector<int32_t> token_ids;
  std::vector<float> logprobs;
  std::vector<int32_t> top_token_ids;  // [positions, top_logprobs], as is the next
  std::vector<float> top_logprobs;
  std::vector<int32_t> kept_token_ids;
  std::vector<int32_t> kept_counts;
  std::string text;
  std::string stop_string;
  std::vector<int32_t> routes;  // [positions, MoE layers, top_k]
  // A score's result, or the prompt's log-probs in the first delta of sample 0. `weights` is set.
  std::optional<Scores> scores;
  std::vector<TracedValue> trace;  // `weights` is set with this too
  FinishReason finish_reason = FinishReason::kNone;

  // Keeps the memory that every token needs.
  void Clear() {
    token_ids.clear();
    logprobs.clear();
    *this = {.token_ids = std::move(token_ids), .logprobs = std::move(logprobs)};
  }
};

// Receives a request's results on the engine thread, so it must never wait for a client.
class Sink {
 public:
  virtual ~Sink() = default;

  // An error ends the request, which is closed with it.
  virtual absl::Status Deliver(const Delta& delta) = 0;
  // Called exactly once, and last. The sink may be destroyed from within.
  virtual void Close(absl::Status status) = 0;
};

}  // namespace lockstep
