// `lockstep bench`: one run of a workload, or several with and without speculation.

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "base/status.h"
#include "clients/cli/commands.h"
#include "clients/cli/load_run.h"

namespace lockstep::cli {
namespace {

// The mean acceptance length is vLLM's: the tokens that a step with drafts gives a sample.
void PrintAcceptance(const DraftTotals& totals, Format format) {
  const auto accepted = static_cast<double>(totals.accepted_tokens);
  const double rate = accepted / std::max<int64_t>(totals.draft_tokens, 1);
  const double length = 1 + accepted / std::max<int64_t>(totals.drafts, 1);
  if (format == Format::kJson) {
    absl::PrintF(R"(,"speculation":{"drafts":%d,"draft_tokens":%d,"accepted_tokens":%d,)"
                 R"("acceptance_rate":%.6f,"mean_acceptance_length":%.6f})",
                 totals.drafts, totals.draft_tokens, totals.accepted_tokens, rate, length);
  } else {
    absl::PrintF("%d of %d draft tokens accepted (%.1f%%); mean acceptance length %.2f\n",
                 totals.accepted_tokens, totals.draft_tokens, 100 * rate, length);
  }
}

// By nearest rank.
float Percentile(const std::vector<float>& sorted, int percent) {
  return sorted[(sorted.size() * percent + 99) / 100 - 1];
}

void Report(LoadResults results, const Workload& load, const v1::ServerInfo& info, Format format) {
  const int64_t prompt_tokens = results.prompt_tokens;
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
  }
  if (info.has_speculative_config()) PrintAcceptance(results.speculation, format);
  if (!json) absl::PrintF("%-16s%12s%12s%12s%12s\n", "milliseconds", "p50", "p90", "p99", "max");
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

// What a run's samples were, in bits.
class Transcript {
 public:
  void Add(int64_t sample, const v1::Completion& news) {
    if (sample >= std::ssize(samples_)) samples_.resize(sample + 1);
    for (int i = 0; i < news.token_ids_size(); ++i) {
      samples_[sample].push_back({news.token_ids(i), std::bit_cast<uint32_t>(news.logprobs(i))});
    }
  }

  // `run` says what this run was. The first one never speculates.
  absl::Status RequireEqual(const Transcript& first, const std::string& run) const {
    if (samples_.size() != first.samples_.size()) {
      return absl::DataLossError(absl::StrFormat("%s gave %d samples, and the first run %d", run,
                                                 samples_.size(), first.samples_.size()));
    }
    for (size_t i = 0; i < samples_.size(); ++i) {
      const std::vector<Token>& own = samples_[i];
      const std::vector<Token>& theirs = first.samples_[i];
      if (own == theirs) continue;
      const size_t at = std::ranges::mismatch(own, theirs).in1 - own.begin();
      return absl::DataLossError(absl::StrFormat(
          "sample %d differs at output token %d: %s has %s, and the first run, without "
          "speculation, has %s",
          i, at, run, Shown(own, at), Shown(theirs, at)));
    }
    return absl::OkStatus();
  }

 private:
  struct Token {
    int32_t id = 0;
    uint32_t logprob_bits = 0;

    bool operator==(const Token&) const = default;
  };

  static std::string Shown(const std::vector<Token>& sample, size_t at) {
    if (at == sample.size()) return "ended";
    return absl::StrFormat("token %d with the log-prob %.9g", sample[at].id,
                           std::bit_cast<float>(sample[at].logprob_bits));
  }

  std::vector<std::vector<Token>> samples_;
};

// The runs with speculation, or those without.
struct Side {
  std::vector<double> seconds;
  int64_t cached_tokens = 0;
  DraftTotals speculation;

  void Add(const LoadResults& run) {
    seconds.insert(std::ranges::upper_bound(seconds, run.seconds), run.seconds);
    cached_tokens += run.cached_tokens;
    speculation.drafts += run.speculation.drafts;
    speculation.draft_tokens += run.speculation.draft_tokens;
    speculation.accepted_tokens += run.speculation.accepted_tokens;
  }

  double median() const {
    return (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
  }

  void Print(const char* name, Format format) const {
    const int64_t runs = std::ssize(seconds);
    if (format == Format::kJson) {
      absl::PrintF(R"(,"%s":{"runs":%d,"median_seconds":%.6f,"min_seconds":%.6f,)"
                   R"("max_seconds":%.6f,"cached_tokens":%d})",
                   name, runs, median(), seconds.front(), seconds.back(), cached_tokens / runs);
    } else {
      absl::PrintF("%-8sspeculation: %.2f s (%.2f to %.2f in %d runs), %d prompt tokens cached\n",
                   name, median(), seconds.front(), seconds.back(), runs, cached_tokens / runs);
    }
  }
};

// `run` is any of them, since all have the same samples.
void ReportSides(const Side& without, const Side& with, const LoadResults& run, Format format) {
  const bool json = format == Format::kJson;
  if (json) {
    absl::PrintF(R"({"samples":%d,"prompt_tokens":%d,"output_tokens":%d)", run.samples,
                 run.prompt_tokens, run.output_tokens);
  } else {
    absl::PrintF("%d samples with %d output tokens, equal in every bit in all runs\n", run.samples,
                 run.output_tokens);
  }
  without.Print("without", format);
  with.Print("with", format);
  PrintAcceptance(with.speculation, format);
  const double speedup = without.median() / with.median();
  if (json) {
    absl::PrintF(R"(,"speedup":%.6f})"
                 "\n",
                 speedup);
  } else {
    absl::PrintF("the batch finishes %.2f times as fast with speculation\n", speedup);
  }
}

}  // namespace

absl::Status Bench(const Client& client, const Workload& workload, Format format) {
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  LS_ASSIGN_OR_RETURN(Traffic traffic, Traffic::For(workload, client, info));
  LS_ASSIGN_OR_RETURN(LoadResults results,
                      RunLoad(client, std::move(traffic), {.concurrency = workload.concurrency}));
  Report(std::move(results), workload, info, format);
  return absl::OkStatus();
}

absl::Status CompareSpeculation(const Client& client, const Workload& workload, int rounds,
                                Format format) {
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  if (!info.has_speculative_config()) {
    return absl::FailedPreconditionError(
        "--compare-speculation needs a daemon that was started with --speculative-config");
  }
  LS_ASSIGN_OR_RETURN(const Traffic traffic, Traffic::For(workload, client, info));
  // Without this the first run alone would have to compute the prompts.
  const auto prompt_only = [](v1::GenerateRequest& each) {
    each.mutable_sampling()->set_max_tokens(1);
  };
  LS_RETURN_IF_ERROR(RunLoad(client, traffic, {workload.concurrency, prompt_only}).status());

  constexpr std::array kSpeculates = {false, true, true, false};
  Side without, with;
  Transcript first;
  LoadResults results;
  for (int run = 0; run < rounds * std::ssize(kSpeculates); ++run) {
    const bool speculate = kSpeculates[run % kSpeculates.size()];
    Transcript transcript;
    const LoadOptions options{
        .concurrency = workload.concurrency,
        .adjust = [&](v1::GenerateRequest& each) { each.set_speculate(speculate); },
        .observe = std::bind_front(&Transcript::Add, run == 0 ? &first : &transcript)};
    LS_ASSIGN_OR_RETURN(results, RunLoad(client, traffic, options));
    (speculate ? with : without).Add(results);
    if (run == 0) continue;
    LS_RETURN_IF_ERROR(transcript.RequireEqual(
        first,
        absl::StrFormat("run %d, %s speculation,", run + 1, speculate ? "with" : "without")));
  }
  ReportSides(without, with, results, format);
  return absl::OkStatus();
}

}  // namespace lockstep::cli
