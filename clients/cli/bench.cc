// The load generator.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>

#include "base/mutex.h"
#include "base/status.h"
#include "clients/cli/commands.h"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;

double Milliseconds(Clock::duration time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

// Makes the requests one at a time, so that a long run holds only those in flight.
class Traffic {
 public:
  Traffic(const Workload& load, const v1::ServerInfo& info)
      : load_(load),
        longest_(info.max_model_len() - load.prompt_tokens),
        random_(load.sampling.has_seed() ? load.sampling.seed() : std::random_device()()),
        token_(0, info.vocab_size() - 1),
        prompt_(load.prompt_tokens) {
    std::generate_n(prompt_.begin(), load.shared_tokens, [&] { return token_(random_); });
  }

  int samples_per_request() const { return load_.use_n ? load_.group_size : 1; }
  int64_t samples() const { return int64_t{load_.groups} * load_.group_size; }
  bool exhausted() const { return made_ == samples(); }

  v1::GenerateRequest Next() {
    if (made_ % load_.group_size == 0) {
      std::generate(prompt_.begin() + load_.shared_tokens, prompt_.end(),
                    [&] { return token_(random_); });
    }
    made_ += samples_per_request();
    const double length = load_.output_tokens * std::exp(load_.spread * normal_(random_));

    v1::GenerateRequest request;
    request.mutable_prompt_token_ids()->Assign(prompt_.begin(), prompt_.end());
    v1::SamplingParams& sampling = *request.mutable_sampling() = load_.sampling;
    sampling.set_max_tokens(static_cast<int>(std::clamp<double>(std::round(length), 1, longest_)));
    sampling.set_n(samples_per_request());
    sampling.set_seed(random_());
    sampling.set_ignore_eos(true);
    return request;
  }

 private:
  const Workload& load_;
  const int longest_;
  std::mt19937_64 random_;
  std::uniform_int_distribution<int32_t> token_;
  std::normal_distribution<double> normal_;
  std::vector<int32_t> prompt_;
  int64_t made_ = 0;
};

struct Results {
  int64_t samples = 0;
  int64_t output_tokens = 0;
  // In milliseconds.
  std::vector<float> first_token, between_tokens, whole_sample;
  double seconds = 0;
};

class Run {
 public:
  Run(const Client& client, Traffic& traffic) : client_(client), traffic_(traffic) {}

  absl::StatusOr<Results> Finish(int concurrency) && {
    const Clock::time_point start = Clock::now();
    const int most_requests = std::max(1, concurrency / traffic_.samples_per_request());
    const bool terminal = isatty(STDERR_FILENO) != 0;
    const MutexLock lock(mutex_);
    while (HasMore() || in_flight_ > 0) {
      if (HasMore() && in_flight_ < most_requests) {
        ++in_flight_;
        mutex_.Unlock();
        Start(traffic_.Next());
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
    return std::move(results_);
  }

 private:
  bool HasMore() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return status_.ok() && !traffic_.exhausted();
  }

  void Start(v1::GenerateRequest request) {
    const Clock::time_point sent = Clock::now();
    auto on_delta = [this, sent, last = std::vector(request.sampling().n(), sent)](
                        const v1::GenerateResponse& delta) mutable {
      const Clock::time_point now = Clock::now();
      const MutexLock lock(mutex_);
      for (const v1::Completion& sample : delta.completions()) {
        const int tokens = sample.token_ids_size();
        const Clock::time_point before = std::exchange(last.at(sample.index()), now);
        results_.output_tokens += tokens;
        if (before == sent) {
          results_.first_token.push_back(Milliseconds(now - sent));
          // Those that came with the first took no time after it.
          results_.between_tokens.insert(results_.between_tokens.end(), std::max(tokens - 1, 0), 0);
        } else if (tokens > 0) {  // A message may join several steps.
          results_.between_tokens.insert(results_.between_tokens.end(), tokens,
                                         Milliseconds(now - before) / tokens);
        }
        if (sample.finish_reason().empty()) continue;
        ++results_.samples;
        results_.whole_sample.push_back(Milliseconds(now - sent));
      }
    };
    client_.StartStream(std::move(request), std::move(on_delta), [this](const absl::Status& end) {
      const MutexLock lock(mutex_);
      status_.Update(end);
      --in_flight_;
      ended_.NotifyOne();
    });
  }

  void ShowProgress() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    constexpr int kWidth = 30;
    const std::string bar(kWidth * results_.samples / traffic_.samples(), '#');
    absl::FPrintF(stderr, "\r[%-*s] %d/%d samples, %.1f output tokens/s ", kWidth, bar,
                  results_.samples, traffic_.samples(), results_.output_tokens / results_.seconds);
  }

  const Client& client_;
  Traffic& traffic_;
  Mutex mutex_;
  CondVar ended_;
  int in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Results results_ ABSL_GUARDED_BY(mutex_);
};

// By nearest rank.
float Percentile(const std::vector<float>& sorted, int percent) {
  return sorted[(sorted.size() * percent + 99) / 100 - 1];
}

void Report(Results results, const Workload& load, Format format) {
  const int64_t prompt_tokens = int64_t{load.groups} * load.prompt_tokens;
  const double output_rate = results.output_tokens / results.seconds;
  const bool json = format == Format::kJson;
  if (json) {
    absl::PrintF(R"({"samples":%d,"seconds":%.6f,"prompt_tokens":%d,"output_tokens":%d,)"
                 R"("output_tokens_per_s":%.3f)",
                 results.samples, results.seconds, prompt_tokens, results.output_tokens,
                 output_rate);
  } else {
    absl::PrintF("%d samples of %d prompts in %.2f s\n", results.samples, load.groups,
                 results.seconds);
    absl::PrintF("%d prompt tokens, %.1f a second; %d output tokens, %.1f a second\n",
                 prompt_tokens, prompt_tokens / results.seconds, results.output_tokens,
                 output_rate);
    absl::PrintF("%-16s%12s%12s%12s%12s\n", "milliseconds", "p50", "p90", "p99", "max");
  }
  for (const auto& [name, times] : {std::pair{"first_token", &results.first_token},
                                    {"between_tokens", &results.between_tokens},
                                    {"whole_sample", &results.whole_sample}}) {
    if (times->empty()) continue;
    std::ranges::sort(*times);
    const auto at = [&](int percent) { return Percentile(*times, percent); };
    if (json) {
      absl::PrintF(R"(,"%s_ms":{"p50":%.3f,"p90":%.3f,"p99":%.3f,"max":%.3f})", name, at(50),
                   at(90), at(99), at(100));
    } else {
      absl::PrintF("%-16s%12.2f%12.2f%12.2f%12.2f\n", name, at(50), at(90), at(99), at(100));
    }
  }
  if (json) absl::PrintF("}\n");
}

}  // namespace

absl::Status Bench(const Client& client, const Workload& workload, Format format) {
  if (workload.shared_tokens > workload.prompt_tokens) {
    return Invalid("--shared-tokens is %d, more than --prompt-tokens, %d", workload.shared_tokens,
                   workload.prompt_tokens);
  }
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  if (workload.prompt_tokens >= info.max_model_len()) {
    return Invalid("--prompt-tokens is %d, which leaves no room in max_model_len, %d",
                   workload.prompt_tokens, info.max_model_len());
  }
  Traffic traffic(workload, info);
  LS_ASSIGN_OR_RETURN(Results results, Run(client, traffic).Finish(workload.concurrency));
  Report(std::move(results), workload, format);
  return absl::OkStatus();
}

}  // namespace lockstep::cli
