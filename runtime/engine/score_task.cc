// A Score request: a prefill that keeps its log-probs. It delivers its result whole, so that it can
// start again when the weights change.

#include "base/status.h"
#include "runtime/engine/scorer.h"
#include "runtime/engine/task.h"

namespace lockstep {
namespace {

class ScoreTask final : public Task {
 public:
  ScoreTask(ScoreRequest request, int vocab_size)
      : request_(std::move(request)),
        scorer_(request_.token_ids,
                {.temperature = LogProbTemperature(request_.temperature),
                 .top_logprobs = request_.top_logprobs,
                 .ranks = request_.top_logprobs > 0,
                 .logits = request_.return_logits},
                vocab_size) {
    // The last token is only a target.
    tokens = std::span(request_.token_ids).first(request_.token_ids.size() - 1);
  }

  void Plan(const Chunk& chunk, StepInput& step) override { scorer_.Plan(chunk, step); }

  absl::StatusOr<bool> Absorb(const StepResult& result, const RouteStore& routes,
                              Delta& delta) override {
    LS_RETURN_IF_ERROR(scorer_.Absorb(result));
    reusable = scorer_.scored();
    if (!scorer_.done()) return false;
    if (request_.return_routes) routes.Read(*this, 0, reusable, delta.routes);
    delta.scores = scorer_.Take();
    return true;
  }

  void Restart() override {
    scorer_.Restart();
    reusable = 0;
  }

  bool Abort(Delta&) override { return false; }

 private:
  const ScoreRequest request_;
  Scorer scorer_;
};

}  // namespace

std::unique_ptr<Task> MakeScoreTask(ScoreRequest request, int vocab_size) {
  return std::make_unique<ScoreTask>(std::move(request), vocab_size);
}

}  // namespace lockstep
