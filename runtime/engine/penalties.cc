#include "runtime/engine/penalties.h"

#include <algorithm>

namespace lockstep {

bool Penalties::depend_on_tokens() const {
  const SamplingParams& params = request_.sampling;
  return params.repetition_penalty != 1 || params.presence_penalty != 0 ||
         params.frequency_penalty != 0;
}

void Penalties::Append(std::span<const int32_t> tokens, std::span<const int32_t> drafts,
                       int position, int row, std::vector<Penalty>& out) {
  Observe(tokens);
  std::span<const int32_t> banned;
  if (position - std::ssize(request_.prompt) < request_.sampling.min_tokens) {
    banned = request_.banned_before_min_tokens;
  }
  for (const int32_t token : banned) out.push_back({.row = row, .token = token, .factor = 0});
  if (!depend_on_tokens()) drafts = {};
  const auto add = [&](int32_t token, Entry entry) {
    if (std::ranges::binary_search(banned, token)) return;
    for (auto times = std::ranges::count(drafts, token); times > 0; --times) Count(entry);
    entry.penalty.row = row;
    entry.penalty.token = token;
    out.push_back(entry.penalty);
  };
  for (const auto& [token, entry] : entries_) add(token, entry);
  for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
    if (!entries_.contains(*draft) && std::ranges::find(drafts, *draft) == draft) add(*draft, {});
  }
}

void Penalties::Count(Entry& entry) const {
  const SamplingParams& params = request_.sampling;
  entry.penalty.factor = params.repetition_penalty;
  entry.penalty.cost =
      params.frequency_penalty * static_cast<float>(++entry.count) + params.presence_penalty;
}

// Nothing is kept until the first call, so that a sample that waits holds no memory.
void Penalties::Observe(std::span<const int32_t> tokens) {
  const SamplingParams& params = request_.sampling;
  if (observed_ == 0) {
    for (const auto& [token, bias] : params.logit_bias) entries_[token].penalty.bias = bias;
    if (params.repetition_penalty != 1 && !params.repetition_ignores_prompt) {
      for (const int32_t token : request_.prompt) {
        entries_[token].penalty.factor = params.repetition_penalty;
      }
    }
    observed_ = request_.prompt.size();
  }
  if (!depend_on_tokens()) return;
  for (const int32_t token : tokens.subspan(observed_)) Count(entries_[token]);
  observed_ = tokens.size();
}

}  // namespace lockstep
