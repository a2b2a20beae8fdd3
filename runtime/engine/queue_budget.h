#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "base/mutex.h"
#include "base/status.h"
#include "runtime/executor/model_options.h"

namespace lockstep {

// Bounds the work that has been accepted and has not ended. Thread-safe.
class QueueBudget {
 public:
  // Gives its part back when it is destroyed, which must be before the budget is.
  using Share = std::unique_ptr<void, std::function<void(void*)>>;

  explicit QueueBudget(const EngineOptions& options) : options_(options) {}

  absl::StatusOr<Share> Claim(int64_t sequences, int64_t tokens) {
    const MutexLock lock(mutex_);
    LS_RETURN_IF_ERROR(Check("seqs", sequences_, sequences, options_.max_queued_seqs));
    LS_RETURN_IF_ERROR(Check("tokens", tokens_, tokens, options_.max_queued_tokens));
    sequences_ += sequences;
    tokens_ += tokens;
    return Share(this, [=, this](void*) {
      const MutexLock lock(mutex_);
      sequences_ -= sequences;
      tokens_ -= tokens;
    });
  }

  // A request that even an empty queue would refuse is a bad one. `what` is "seqs" or "tokens".
  static absl::Status CheckFits(const char* what, int64_t count, int limit) {
    if (count <= limit) return absl::OkStatus();
    return Invalid("the request alone has %d %s, and --max-queued-%s is %d", count, what, what,
                   limit);
  }

  // Of requests that would have fitted an emptier queue.
  int64_t refusals() const { return refusals_; }

 private:
  absl::Status Check(const char* what, int64_t queued, int64_t more, int limit) {
    if (queued + more <= limit) return absl::OkStatus();
    LS_RETURN_IF_ERROR(CheckFits(what, more, limit));
    ++refusals_;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the queue is full: it holds %d, this request adds %d, and --max-queued-%s is %d", queued,
        more, what, limit));
  }

  const EngineOptions options_;
  Mutex mutex_;
  int64_t sequences_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<int64_t> refusals_ = 0;
};

}  // namespace lockstep
