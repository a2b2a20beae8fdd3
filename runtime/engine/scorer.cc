#include "runtime/engine/scorer.h"

#include <algorithm>

#include "runtime/engine/task.h"

namespace lockstep {

void Scorer::Plan(const Chunk& chunk, StepInput& step) {
  ScoredRows& rows = step.scored;
  count_ = std::max(std::min<int>(chunk.end(), targets_.size()) - scored(), 0);
  first_result_ = rows.size();
  first_returned_ = static_cast<int>(rows.returned.size());
  rows.top = std::max(rows.top, options_.top_logprobs);
  rows.ranked |= options_.ranks;
  for (int position = scored(); position < scored() + count_; ++position) {
    if (options_.logits) rows.returned.push_back(rows.size());
    rows.rows.push_back(step.tokens() - chunk.end() + position);
    rows.temperatures.push_back(options_.temperature);
    rows.targets.push_back(targets_[position]);
  }
}

absl::Status Scorer::Absorb(const StepResult& result) {
  const LogProbResults& rows = result.scored;
  const auto logprobs = rows.logprobs.begin() + first_result_;
  if (const auto nan = std::find_if(logprobs, logprobs + count_, IsNan); nan != logprobs + count_) {
    return NoDistribution(scored() + (nan - logprobs));
  }
  scores_.logprobs.insert(scores_.logprobs.end(), logprobs, logprobs + count_);
  for (int row = first_result_; row < first_result_ + count_; ++row) {
    rows.AppendTop(row, options_.top_logprobs, scores_.top_token_ids, scores_.top_logprobs);
    if (options_.ranks) scores_.ranks.push_back(rows.ranks[row]);
  }
  if (options_.logits) {
    const auto logits = result.logits.begin() + first_returned_ * vocab_size_;
    scores_.logits.insert(scores_.logits.end(), logits, logits + count_ * vocab_size_);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
