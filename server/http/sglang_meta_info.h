// SGLang's `meta_info` of a sample.
#pragma once

#include <memory>
#include <optional>

#include "server/http/batch.h"
#include "server/http/routed_experts.h"

namespace lockstep::http::sglang {

// What a meta_info needs to know of its prompt's request.
struct Shape {
  const ModelInfo* model = nullptr;
  std::string id;
  std::shared_ptr<const v1::SamplingParams> sampling;  // which many prompts may share
  bool logprobs = false;
  int top_logprobs = 0;
  bool token_texts = false;
  int first_scored = -1;  // of the prompt's tokens; -1 for none
  bool routes = false;
  int first_route = 0;  // -1 for that of the prompt's last token

  // No more than the meta_info of a sample of so many tokens takes.
  int64_t LeastBytes(int64_t prompt_tokens, int64_t tokens) const;
};

// Gives the sampling fields SGLang's meaning where it differs from vLLM's, and reads custom_params.
void FollowConventions(const Fields& fields, v1::GenerateRequest& request);
// Reads return_routed_experts and routed_experts_start_len from the body.
void ReadRoutes(const Call& call, Batch& batch, Shape& shape);

// The log-probs of a prompt or of an output.
class Entries {
 public:
  explicit Entries(const Shape& shape) : shape_(shape) {}

  void Add(const v1::Completion& delta);
  // As ReplyFormat::AddScores.
  void Add(const Prompt& prompt, const v1::ScoreResponse& scores);
  void Write(const char* own_key, const char* top_key, JsonObject& meta) const;

 private:
  template <typename Message>
  void AddRow(int32_t token, const Message& from, int row);
  std::string Entry(float logprob, int32_t token) const;

  const Shape& shape_;
  JsonList own_, top_;
};

// slime's extension. Where sampling is greedy, the token is all that was kept.
class KeptSets {
 public:
  KeptSets() { AppendOffset(); }

  void Add(const v1::Completion& delta, bool greedy);
  void Write(JsonObject& meta) const;

 private:
  void AppendOffset();

  JsonBase64 ids_, offsets_;  // int32, little-endian
  uint32_t total_ = 0;
};

// A member of a Sample, which passes it each delta. It always tells of the whole sample so far.
class MetaInfo {
 public:
  // `input` has the prompt's log-probs, if any are wanted. The arguments must outlive it.
  MetaInfo(const Shape& shape, const Sample& sample, const Entries* input = nullptr);

  void Add(const v1::Completion& delta);
  // A stream leaves out the routed experts until the sample has ended.
  absl::Cord text(bool with_routes = true) const;

 private:
  Json FinishReason() const;

  const Shape& shape_;
  const Sample& sample_;
  const Entries* input_;
  const int first_route_;
  Entries output_;
  KeptSets kept_;
  RoutedExperts routes_;
};

}  // namespace lockstep::http::sglang
