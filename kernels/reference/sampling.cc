// From logits to tokens and log-probs. Sampling adds integers only, so a kernel may find the same
// kept set and token in any order, without the sort.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {
namespace {

struct Outcome {
  int32_t token = kNoToken;
  std::vector<int> kept;  // ascending; empty unless the row truncates
};

Outcome SampleToken(std::span<const float> logits, const SamplingRow& row) {
  std::vector<int> kept = reference::Ranking(logits);
  const bool greedy = row.temperature == 0;
  const float max = logits[kept[0]] / (greedy ? 1.0f : row.temperature);
  if (!std::isfinite(max)) return {};  // A NaN ranks first.
  if (greedy) return {kept[0]};

  const auto mass = [&](int token) { return ToMass(Exp(logits[token] / row.temperature - max)); };
  const auto kept_mass = [&] {
    uint64_t total = 0;
    for (int token : kept) total += mass(token);
    return total;
  };

  if (row.top_k > 0 && row.top_k < std::ssize(kept)) kept.resize(row.top_k);
  if (row.top_p < 1) {
    const uint64_t needed = TopPMass(kept_mass(), row.top_p);
    size_t count = 0;
    for (uint64_t reached = 0; reached < needed; ++count) reached += mass(kept[count]);
    kept.resize(count);
  }
  std::erase_if(kept,
                [&](int token) { return mass(token) == 0 || mass(token) < ToMass(row.min_p); });

  // The kept tokens lie side by side in ascending id, and the random word points into them.
  std::sort(kept.begin(), kept.end());
  uint64_t point = ShareOf(kept_mass(), row.random);
  size_t i = 0;
  for (; point >= mass(kept[i]); ++i) point -= mass(kept[i]);
  return {kept[i], row.truncates() ? kept : std::vector<int>()};
}

}  // namespace

void ReferenceOps::Penalize(const PenalizeArgs& args) {
  for (const Penalty& penalty : std::span(args.penalties, args.count)) {
    const float logit = args.logits.Get(penalty.row, penalty.token);
    args.logits.Set(penalty.row, penalty.token, penalty.Apply(logit));
  }
}

void ReferenceOps::Sample(const SampleArgs& args) {
  for (int row = 0; row < args.logits.rows; ++row) {
    const auto [sampled, kept] = SampleToken(reference::RowOf(args.logits, row), args.rows[row]);
    args.token_ids[row] = sampled;
    if (args.kept == nullptr) continue;
    uint32_t* words = args.kept + int64_t{row} * KeptWords(args.logits.cols);
    std::fill_n(words, KeptWords(args.logits.cols), 0);
    for (int token = 0; token < args.logits.cols && !kept.empty(); ++token) {
      if (std::ranges::binary_search(kept, token)) {
        words[token / 32] |= 1u << token % 32;
      } else {
        args.logits.Set(row, token, -kInfinity);
      }
    }
  }
}

void ReferenceOps::Feed(const FeedArgs& args) {
  for (int32_t& id : std::span(args.token_ids, args.count)) id = std::max(args.sampled[id], 0);
}

void ReferenceOps::LogProbs(const LogProbsArgs& args) {
  for (int row = 0; row < args.logits.rows; ++row) {
    std::vector<float> scaled = reference::RowOf(args.logits, row);
    float max = -kInfinity;
    for (float& logit : scaled) {
      logit /= args.temperatures[row];
      max = fmaxf(max, logit);
    }
    max += 0.0f;  // Which of two zeros is the greater is not defined.
    const float total = reference::WarpSum(
        args.logits.cols, [&](int i, float sum) { return sum + Exp(scaled[i] - max); });
    const auto logprob = [&](int token) { return (scaled[token] - max) - Log(total); };
    args.out[row] = args.token_ids[row] == kNoToken ? NAN : logprob(args.token_ids[row]);

    if (args.top == 0 && args.ranks == nullptr) continue;
    const std::vector<int> best = reference::Ranking(reference::RowOf(args.logits, row));
    if (args.ranks != nullptr) {
      const auto place = std::ranges::find(best, args.token_ids[row]);
      args.ranks[row] = place == best.end() ? 0 : static_cast<int32_t>(place - best.begin()) + 1;
    }
    for (int i = 0; i < args.top; ++i) {
      args.top_ids[row * args.top + i] = best[i];
      args.top_out[row * args.top + i] = logprob(best[i]);
    }
  }
}

}  // namespace lockstep
