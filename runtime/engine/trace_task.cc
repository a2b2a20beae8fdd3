// A Trace request. Like a score, it delivers its result whole, so that it can start again when the
// weights change.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "runtime/engine/task.h"

namespace lockstep {
namespace {

class TraceTask final : public Task {
 public:
  explicit TraceTask(TraceRequest request) : request_(std::move(request)) { Restart(); }

  void Plan(const Chunk& chunk, StepInput& step) override {
    end_ = std::max(chunk.end(), reusable);
    first_result_ = static_cast<int>(step.traced.size());
    for (int position = first_traced; position < end_; ++position) {
      step.traced.push_back(step.tokens() - chunk.end() + position);
    }
    count_ = static_cast<int>(step.traced.size()) - first_result_;
  }

  absl::StatusOr<bool> Absorb(const StepResult& result, const RouteStore& /*routes*/,
                              Delta& delta) override {
    if (count_ > 0) Keep(result.trace);
    if (end_ == std::ssize(request_.token_ids)) {
      delta.trace = std::move(values_);
      return true;
    }
    reusable = end_;
    first_traced = std::max(first_traced, end_);
    if (end_ == std::ssize(tokens)) tokens = std::span(request_.token_ids).first(end_ + 1);
    return false;
  }

  void Restart() override {
    const std::span all(request_.token_ids);
    tokens = all.first(all.size() - request_.decode_tokens);
    reusable = 0;
    first_traced = request_.first_position;
    values_.clear();
  }

  bool Abort(Delta& /*delta*/) override { return false; }

 private:
  void Keep(const std::vector<TracedValue>& step) {
    values_.resize(step.size());
    for (size_t i = 0; i < step.size(); ++i) {
      values_[i].name = step[i].name;
      const auto first = step[i].hashes.begin() + first_result_;
      values_[i].hashes.insert(values_[i].hashes.end(), first, first + count_);
    }
  }

  const TraceRequest request_;
  std::vector<TracedValue> values_;
  int end_ = 0;           // of the positions that have been passed once this step has run
  int first_result_ = 0;  // among the step's traced rows
  int count_ = 0;         // of those that are its own
};

}  // namespace

std::unique_ptr<Task> MakeTraceTask(TraceRequest request) {
  return std::make_unique<TraceTask>(std::move(request));
}

}  // namespace lockstep
