#include "clients/cli/load_run.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/mutex.h"
#include "base/status.h"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;

double Milliseconds(Clock::duration time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

class Run {
 public:
  Run(const Client& client, Traffic& traffic, const LoadOptions& options)
      : client_(client), traffic_(traffic), options_(options) {}

  absl::StatusOr<LoadResults> Finish() && {
    const Clock::time_point start = Clock::now();
    const int most_requests = std::max(1, options_.concurrency / traffic_.samples_per_request());
    const bool terminal = isatty(STDERR_FILENO) != 0;
    const MutexLock lock(mutex_);
    while (HasMore() || in_flight_ > 0) {
      if (HasMore() && in_flight_ < most_requests) {
        ++in_flight_;
        mutex_.Unlock();
        StartNext();
        mutex_.Lock();
        continue;
      }
      const int before = in_flight_;
      ended_.WaitFor(mutex_, std::chrono::milliseconds(200),
                     [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return in_flight_ < before; });
      results_.seconds = Milliseconds(Clock::now() - start) / 1000;
      if (terminal) ShowProgress();
    }
    results_.seconds = Milliseconds(Clock::now() - start) / 1000;
    if (terminal) absl::FPrintF(stderr, "\n");
    LS_RETURN_IF_ERROR(status_);
    results_.prompt_tokens = traffic_.prompt_tokens();
    return std::move(results_);
  }

 private:
  bool HasMore() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return status_.ok() && !traffic_.exhausted();
  }

  void StartNext() {
    const int64_t first_sample = traffic_.made();
    v1::GenerateRequest request = traffic_.Next();
    if (options_.adjust) options_.adjust(request);
    const Clock::time_point sent = Clock::now();
    auto on_delta = [this, first_sample, sent, last = std::vector(request.sampling().n(), sent)](
                        const v1::GenerateResponse& delta) mutable {
      const Clock::time_point now = Clock::now();
      const MutexLock lock(mutex_);
      results_.cached_tokens += delta.cached_tokens();
      for (const v1::DraftCounts& counts : delta.draft_counts()) {
        results_.speculation.drafts += counts.drafts();
        results_.speculation.draft_tokens += counts.draft_tokens();
        results_.speculation.accepted_tokens += counts.accepted_tokens();
      }
      for (const v1::Completion& sample : delta.completions()) {
        Time(sample, sent, std::exchange(last.at(sample.index()), now), now);
        if (options_.observe) options_.observe(first_sample + sample.index(), sample);
      }
    };
    client_.StartStream(std::move(request), std::move(on_delta), [this](const absl::Status& end) {
      const MutexLock lock(mutex_);
      status_.Update(end);
      --in_flight_;
      ended_.NotifyOne();
    });
  }

  // `before` is when the sample last had news, or else `sent`.
  void Time(const v1::Completion& sample, Clock::time_point sent, Clock::time_point before,
            Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const int tokens = sample.token_ids_size();
    results_.output_tokens += tokens;
    if (before == sent) {
      results_.first_token.push_back(Milliseconds(now - sent));
      // Those that came with the first took no time after it.
      results_.between_tokens.insert(results_.between_tokens.end(), std::max(tokens - 1, 0), 0);
    } else if (tokens > 0) {  // A message may hold accepted drafts, and join several steps.
      results_.between_tokens.insert(results_.between_tokens.end(), tokens,
                                     Milliseconds(now - before) / tokens);
    }
    if (sample.finish_reason().empty()) return;
    ++results_.samples;
    results_.whole_sample.push_back(Milliseconds(now - sent));
  }

  void ShowProgress() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    constexpr int kWidth = 30;
    const std::string bar(kWidth * results_.samples / traffic_.samples(), '#');
    absl::FPrintF(stderr, "\r[%-*s] %d/%d samples, %.1f output tokens/s ", kWidth, bar,
                  results_.samples, traffic_.samples(), results_.output_tokens / results_.seconds);
  }

  const Client& client_;
  Traffic& traffic_;
  const LoadOptions& options_;
  Mutex mutex_;
  CondVar ended_;
  int in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  LoadResults results_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<LoadResults> RunLoad(const Client& client, Traffic traffic,
                                    const LoadOptions& options) {
  return Run(client, traffic, options).Finish();
}

}  // namespace lockstep::cli
