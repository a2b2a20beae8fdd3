// A sequence with a purpose: what it asks of a step, and what it makes of the results.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "loaders/tokenizer/tokenizer.h"
#include "runtime/engine/request.h"
#include "runtime/engine/route_store.h"
#include "runtime/spec/temperature.h"

namespace lockstep {

// Guesses at a sample's next tokens.
struct Drafts {
  std::vector<int32_t> tokens;
  std::vector<float> chances;  // that each is accepted, so they never rise

  int size() const { return static_cast<int>(tokens.size()); }
  // `rate` is the token's chance if those before it are accepted.
  void Append(int32_t token, float rate) {
    tokens.push_back(token);
    chances.push_back(chances.empty() ? rate : chances.back() * rate);
  }
  void Truncate(int count) {
    tokens.resize(count);
    chances.resize(count);
  }
};

class Task : public Sequence {
 public:
  virtual ~Task() = default;

  // The chunk's tokens, and then `drafts`, are the last ones in `step`. Adds what is wanted of
  // them. A preempted task passes old positions again.
  virtual void Plan(const Chunk& chunk, StepInput& step) = 0;
  // Adds the results of that chunk to `delta`, and returns whether the task is done. It fails if
  // the logits give no distribution, and is then as it was before the call. A sample gains one
  // token a call, and is called again for as long as that token equals its next draft.
  virtual absl::StatusOr<bool> Absorb(const StepResult& result, const RouteStore& routes,
                                      Delta& delta) = 0;
  // Whether the step that was last planned gives it a token, and the next can be planned without
  // it.
  virtual bool CanOverlap() const { return false; }
  // Adds that token's row to `step`, which follows `last`. Absorb takes the two in turn.
  virtual void PlanOverlapped(const StepInput& /*last*/, StepInput& /*step*/) {}
  // The last delta of a task that is ended early. False if part of a result is of no use.
  virtual bool Abort(Delta& delta) = 0;
  // Its keys are gone, and the weights may be others.
  virtual void Restart() {}

  // How many drafts it could use: those before its last token, if it is a sample that takes any.
  virtual int DraftRoom() const { return 0; }
  // Asks for a draft of the token at `position` from that row, sampled as the token will be.
  virtual void PlanDraft(int /*position*/, int /*row*/, SampledRows& /*rows*/) {}
  virtual std::span<const int32_t> prompt() const { return tokens; }

  // The engine's notes.
  uint64_t ticket = 0;
  int slot = 0;  // among its request's tasks
  bool started = false;
  bool speculates = false;
  Drafts drafts;      // that the last step which was planned for it verifies
  int delivered = 0;  // tokens
  std::shared_ptr<const WeightIdentity> weights;  // that gave the last of them
  std::optional<std::chrono::steady_clock::time_point> last_token;
};

inline Task& TaskOf(const Chunk& chunk) { return static_cast<Task&>(*chunk.sequence); }

// The request must be valid, with its seed and max_tokens set, and with every token that ends a
// sample in stop_token_ids, sorted and distinct. `tokenizer` may be null.
std::unique_ptr<Task> MakeSampleTask(std::shared_ptr<const GenerateRequest> request, int index,
                                     int vocab_size, const Tokenizer* tokenizer);

// The request must be valid, and have two tokens or more.
std::unique_ptr<Task> MakeScoreTask(ScoreRequest request, int vocab_size);

// The request must be valid.
std::unique_ptr<Task> MakeTraceTask(TraceRequest request);

// Greedy sampling has no distribution of its own, so it reports the model's.
inline float LogProbTemperature(float temperature) {
  return IsGreedy(temperature) ? 1 : temperature;
}

inline absl::Status NoDistribution(int64_t position) {
  return absl::InternalError(
      absl::StrCat("the logits at position ", position, " are NaN or infinite; check the weights"));
}

}  // namespace lockstep
