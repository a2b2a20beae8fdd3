// How a generating route turns the messages of GenerateStream into JSON. The text grows as they
// arrive, so a reply's true size is known at every moment, and little else is kept.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/v1/inference.pb.h"
#include "server/http/json_text.h"

namespace lockstep::http {

inline std::span<const int32_t> SpanOf(const google::protobuf::RepeatedField<int32_t>& ids) {
  return {ids.data(), static_cast<size_t>(ids.size())};
}

struct Prompt {
  int index = 0;  // in its request
  std::vector<int32_t> token_ids;
  int cached_tokens = 0;
  int scored = 0;                    // tokens whose log-probs have arrived; the first has none
  nlohmann::ordered_json scored_by;  // the version and hash of the weights that gave them, or null
};

struct TokenCounts {
  int64_t prompt = 0, completion = 0, cached = 0;
};

// One sample so far. A route adds its lists.
class Sample {
 public:
  // `index` counts through all prompts of the request.
  Sample(const Prompt& prompt, int index) : prompt_(prompt), index_(index) {}
  virtual ~Sample() = default;

  void Add(const v1::Completion& delta);
  // Follows the delta that it came with.
  void Add(const v1::DraftCounts& counts);
  bool finished() const { return !finish_reason_.empty(); }

  virtual absl::Cord text() const = 0;
  // For a stream: the event that tells of the deltas since the last one. Empty if there is none.
  virtual absl::Cord TakeEvent() = 0;

  const Prompt& prompt() const { return prompt_; }
  int index() const { return index_; }
  int tokens() const { return tokens_; }
  int draft_tokens() const { return draft_tokens_; }
  int accepted_tokens() const { return accepted_tokens_; }
  const std::string& finish_reason() const { return finish_reason_; }
  const std::string& stop_string() const { return stop_string_; }
  // The token that ended it, if it is one of the candidates.
  std::optional<int32_t> StopToken(std::span<const int32_t> candidates) const;
  // Which weights gave the tokens from `start` up to `end`, as SGLang and vLLM list them, and with
  // their hashes. Empty if nothing has been computed.
  nlohmann::ordered_json WeightSpans() const;

 protected:
  virtual void AddToLists(const v1::Completion& delta) = 0;

 private:
  const Prompt& prompt_;
  const int index_;
  int tokens_ = 0;
  int draft_tokens_ = 0;
  int accepted_tokens_ = 0;
  int32_t last_token_ = 0;
  std::string finish_reason_, stop_string_;
  std::vector<v1::WeightSpan> spans_;
};

// One for each request. It outlives its samples.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  // No more than a sample of so many tokens takes in the reply. For a stream, no more than it adds
  // to the events that may be sent together.
  virtual int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const = 0;

  // Called before anything else about that prompt.
  virtual void AddPrompt(const Prompt& /*prompt*/) {}
  // Row 0 is about token `prompt.scored + 1`.
  virtual void AddScores(const Prompt& prompt, const v1::ScoreResponse& scores) = 0;
  virtual std::unique_ptr<Sample> NewSample(const Prompt& prompt, int index) const = 0;

  virtual absl::Cord Reply(const JsonList& samples, const TokenCounts& counts) const = 0;
  // Of a stream, once a prompt has been added and before any event of its samples.
  virtual std::vector<absl::Cord> OpeningEvents() const { return {}; }
  // Of a stream. Empty if there is none.
  virtual absl::Cord LastEvent(const TokenCounts& /*counts*/) const { return {}; }
};

}  // namespace lockstep::http
