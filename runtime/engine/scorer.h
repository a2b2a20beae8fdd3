#pragma once

#include <span>

#include "absl/status/status.h"
#include "runtime/engine/request.h"
#include "runtime/engine/scheduler.h"
#include "runtime/executor/step.h"

namespace lockstep {

// Keeps the log-probs of given tokens as a prefill passes over them. It needs every position's
// logits, so its sequence may take from the cache only the positions that it has scored already.
class Scorer {
 public:
  struct Options {
    float temperature = 1;  // positive
    int top_logprobs = 0;
    bool ranks = false;
    bool logits = false;
  };

  // The tokens must outlive it. Position i gives the log-prob of token i + 1.
  Scorer(std::span<const int32_t> tokens, const Options& options, int vocab_size)
      : targets_(tokens.subspan(1)), options_(options), vocab_size_(vocab_size) {}

  // As Task's.
  void Plan(const Chunk& chunk, StepInput& step);
  absl::Status Absorb(const StepResult& result);
  // Forgets what it has, so that one set of weights gives all of the result.
  void Restart() { scores_ = {}; }

  int scored() const { return static_cast<int>(scores_.logprobs.size()); }
  bool done() const { return scored() == std::ssize(targets_); }
  Scores Take() { return std::move(scores_); }

 private:
  const std::span<const int32_t> targets_;
  const Options options_;
  const int64_t vocab_size_;
  Scores scores_;
  int count_ = 0;           // of the new positions in this step
  int first_result_ = 0;    // among the step's scored rows
  int first_returned_ = 0;  // among those whose logits are returned
};

}  // namespace lockstep
