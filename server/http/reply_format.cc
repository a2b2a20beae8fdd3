#include "server/http/reply_format.h"

#include <algorithm>

namespace lockstep::http {

void Sample::Add(const v1::Completion& delta) {
  AddToLists(delta);
  tokens_ += delta.token_ids_size();
  if (!delta.token_ids().empty()) last_token_ = *delta.token_ids().rbegin();
  finish_reason_ = delta.finish_reason();
  stop_string_ = delta.stop_string();
  spans_.insert(spans_.end(), delta.weight_versions().begin(), delta.weight_versions().end());
}

void Sample::Add(const v1::DraftCounts& counts) {
  draft_tokens_ += counts.draft_tokens();
  accepted_tokens_ += counts.accepted_tokens();
}

std::optional<int32_t> Sample::StopToken(std::span<const int32_t> candidates) const {
  if (finish_reason_ != "stop" || std::ranges::count(candidates, last_token_) == 0) return {};
  return last_token_;
}

nlohmann::ordered_json Sample::WeightSpans() const {
  nlohmann::ordered_json list = nlohmann::ordered_json::array();
  for (size_t i = 0; i < spans_.size(); ++i) {
    list.push_back({{"version", spans_[i].weight_version()},
                    {"start", spans_[i].first_token()},
                    {"end", i + 1 < spans_.size() ? spans_[i + 1].first_token() : tokens_},
                    {"hash", spans_[i].weight_hash()}});
  }
  return list;
}

}  // namespace lockstep::http
