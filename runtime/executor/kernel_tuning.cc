#include "runtime/executor/kernel_tuning.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "base/log.h"
#include "runtime/executor/graph_padding.h"

namespace lockstep {
namespace {

// The sizes of the decode graphs, and then powers of two up to the largest step.
std::vector<int> TokenCounts(const SchedulingLimits& limits) {
  std::vector<int> counts = {1};
  while (counts.back() < limits.max_tokens) {
    const int next = counts.back() + 1;
    counts.push_back(next <= limits.MostDecodeRows()
                         ? GraphRows(next, limits)
                         : std::min<int>(std::bit_ceil<unsigned>(next), limits.max_tokens));
  }
  return counts;
}

}  // namespace

absl::StatusOr<TuningRequest> MakeTuningRequest(const std::map<GemmShape, ModelGemms>& gemms,
                                                const SchedulingLimits& limits,
                                                const ModelOptions& options, Group& group) {
  TuningRequest request{
      .gemms = gemms,
      .token_counts = TokenCounts(limits),
      .measure = options.autotune,
  };
  for (const KernelChoices::Rule& rule : options.kernel_choices.rules) {
    request.fixed.rules = {rule};
    absl::Status own = WithContext(request.Check(), "--kernel-choices");
    LS_ASSIGN_OR_RETURN(const std::vector<int> fits, group.AllGather(int{own.ok()}));
    if (std::ranges::max(fits) == 0) return own;
  }
  request.fixed = options.kernel_choices;
  return request;
}

absl::Status TuneKernels(Device& device, Group& group, TuningRequest request) {
  const auto start = std::chrono::steady_clock::now();
  request.progress = [&] { group.Progress(); };
  const absl::StatusOr<std::vector<std::string>> lines =
      group.Watched([&] { return device.Tune(request); });
  LS_RETURN_IF_ERROR(WithContext(lines.status(), "autotune"));
  for (const std::string& line : *lines) LogInfo("autotune: %s", line);
  LogInfo("autotune: done after %.1f s",
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return absl::OkStatus();
}

}  // namespace lockstep
