// Sends a workload's requests, and times what comes back.
#pragma once

#include <functional>
#include <vector>

#include "clients/cli/workload.h"

namespace lockstep::cli {

struct DraftTotals {
  int64_t drafts = 0;
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
};

struct LoadResults {
  int64_t samples = 0;
  int64_t prompt_tokens = 0;  // once for each group
  int64_t cached_tokens = 0;  // once for each request
  int64_t output_tokens = 0;
  DraftTotals speculation;
  // In milliseconds.
  std::vector<float> first_token, between_tokens, whole_sample;
  double seconds = 0;
};

struct LoadOptions {
  int concurrency = 1;                               // samples in flight
  std::function<void(v1::GenerateRequest&)> adjust;  // may be empty, as may the next
  // Gets each sample's number among all of the traffic's, and its news. Calls never overlap.
  std::function<void(int64_t, const v1::Completion&)> observe;
};

// Shows a progress bar on a terminal. After a request fails it starts no more.
absl::StatusOr<LoadResults> RunLoad(const Client& client, Traffic traffic,
                                    const LoadOptions& options);

}  // namespace lockstep::cli
