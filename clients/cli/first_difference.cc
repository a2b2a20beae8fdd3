#include "clients/cli/first_difference.h"

#include <algorithm>
#include <climits>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace lockstep::cli {
namespace {

constexpr int kPositionsAtOnce = 4096;  // the limit in inference.proto

absl::StatusOr<v1::TraceResponse> TraceOf(const Client& client, const v1::TraceRequest& request,
                                          const std::string& weight_hash) {
  LS_ASSIGN_OR_RETURN(v1::TraceResponse trace, client.Trace(request));
  LS_RETURN_IF_ERROR(CheckWeightsUnchanged(trace.weight_hash(), weight_hash));
  return trace;
}

bool HaveOneShape(const v1::TracedValue& one, const v1::TracedValue& other) {
  return one.name() == other.name() && one.hashes_size() == other.hashes_size();
}

}  // namespace

std::optional<int> Difference::layer() const {
  const std::vector<std::string> parts = absl::StrSplit(name, '.');
  int index = 0;
  if (parts.size() > 1 && parts[0] == "layers" && absl::SimpleAtoi(parts[1], &index)) return index;
  return std::nullopt;
}

absl::Status CheckWeightsUnchanged(const std::string& hash, const std::string& expected) {
  if (hash == expected) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "weight_hash changed from %s to %s during the check; run it again between updates", expected,
      hash));
}

absl::StatusOr<std::optional<Difference>> FirstDifference(const Client& tested,
                                                          const Client& reference,
                                                          std::span<const int32_t> token_ids,
                                                          int decode_tokens,
                                                          const std::string& weight_hash) {
  const auto length = static_cast<int>(token_ids.size());
  std::optional<Difference> found;
  int found_index = INT_MAX;
  for (int first = 0; first < length; first += kPositionsAtOnce) {
    const int end = std::min(first + kPositionsAtOnce, length);
    v1::TraceRequest request;
    request.mutable_token_ids()->Assign(token_ids.begin(), token_ids.begin() + end);
    request.set_first_position(first);
    LS_ASSIGN_OR_RETURN(const v1::TraceResponse expected, TraceOf(reference, request, weight_hash));
    request.set_decode_tokens(std::max(decode_tokens - (length - end), 0));
    LS_ASSIGN_OR_RETURN(const v1::TraceResponse actual, TraceOf(tested, request, weight_hash));
    if (!std::ranges::equal(actual.values(), expected.values(), HaveOneShape)) {
      return absl::FailedPreconditionError(
          "the two daemons trace different values; run one release of lockstepd on both");
    }
    for (int i = 0; i < std::min(found_index, actual.values_size()); ++i) {
      const auto& hashes = actual.values(i).hashes();
      const auto at = std::ranges::mismatch(hashes, expected.values(i).hashes()).in1;
      if (at == hashes.end()) continue;
      found = {actual.values(i).name(), first + static_cast<int>(at - hashes.begin())};
      found_index = i;
    }
  }
  return found;
}

}  // namespace lockstep::cli
