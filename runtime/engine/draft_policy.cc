#include "runtime/engine/draft_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <functional>

namespace lockstep {
namespace {

constexpr double kRememberedSteps = 256;
// What the prior's two costs weigh, in steps. Its fixed cost is 0.
constexpr double kMarginalWeight = 2, kFixedWeight = 0.5;
// A step with fewer drafts a sequence than this says little about their cost.
constexpr double kTellingDrafts = 0.25;
// A time counts as off by this factor at most. Its step may have recorded a graph, or have been
// interrupted.
constexpr double kOutlier = 1.5;
// A smaller gain may be no more than the error of the estimates.
constexpr double kLeastGain = 1.01;
// A step goes without drafts after this many, to be timed, and sooner if the batch has changed.
constexpr int kStepsBetweenPlain = 48, kStepsBetweenPlainAfterChange = 4;
constexpr int kStepsBetweenTrials = 16;

}  // namespace

void DraftOffer::Limit(int room) {
  if (std::ssize(chances) <= room) return;
  std::ranges::nth_element(chances, chances.begin() + room, std::greater());
  chances.resize(room);
}

void DraftOffer::Join(const DraftOffer& other) {
  load.sequences += other.load.sequences;
  load.keys += other.load.keys;
  load.prefills |= other.load.prefills;
  chances.insert(chances.end(), other.chances.begin(), other.chances.end());
}

// Each step weighs about the same whatever its x, so that no single slow one can end speculation.
void DraftPolicy::Fit::Add(double x, double y) {
  const double weight = 1 / (x * x + kTellingDrafts * kTellingDrafts);
  weight_ += weight;
  x_ += weight * x;
  xx_ += weight * x * x;
  y_ += weight * y;
  xy_ += weight * x * y;
}

void DraftPolicy::Fit::Fade() {
  for (double* sum : {&weight_, &x_, &xx_, &y_, &xy_}) *sum -= *sum / kRememberedSteps;
}

DraftPolicy::Costs DraftPolicy::Fit::Solve(double prior_marginal) const {
  const double weight = weight_ + kFixedWeight;
  const double xx = xx_ + kMarginalWeight, xy = xy_ + kMarginalWeight * prior_marginal;
  const double fixed = std::max((y_ * xx - xy * x_) / (weight * xx - x_ * x_), 0.0);
  return {fixed, std::max((xy - fixed * x_) / xx, 0.0)};
}

int DraftPolicy::SizeOf(const StepLoad& load) {
  return static_cast<int>(std::bit_width<unsigned>(load.sequences));
}

// The prior is hopeful, though less so for a larger batch. A step with a prefill cannot be compared
// with any other, and so could never correct it. That one relies on evidence alone.
DraftPolicy::Costs DraftPolicy::CostsOf(const StepLoad& load) const {
  const int size = SizeOf(load);
  return fits_[size].Solve(load.prefills ? 1 : 0.1 + 0.06 * std::min(size, 9));
}

bool DraftPolicy::HasPlainTimeOf(const StepLoad& load) const {
  constexpr int64_t kFewKeys = 128;  // of a sequence
  return std::abs(load.sequences - plain_load_.sequences) <= load.sequences / 8 &&
         std::abs(load.keys - plain_load_.keys) <= load.keys / 4 + load.sequences * kFewKeys;
}

float DraftPolicy::LeastChance(DraftOffer offer) const {
  auto& [load, chances] = offer;
  const int most_steps = HasPlainTimeOf(load) ? kStepsBetweenPlain : kStepsBetweenPlainAfterChange;
  if (!load.prefills && steps_since_plain_ >= most_steps) return kNoDrafts;

  std::ranges::sort(chances, std::greater());
  const Costs costs = CostsOf(load);
  const float least = BestCut(chances, load.sequences, costs);
  const bool trial = !load.prefills && (steps_since_plain_ + 1) % kStepsBetweenTrials == 0;
  if (least == kNoDrafts || !trial) return least;
  // Steps of one length cannot tell the two costs apart, so this one is longer.
  return BestCut(chances, load.sequences, {costs.fixed, costs.marginal / 4});
}

float DraftPolicy::BestCut(std::span<const float> chances, int sequences, Costs costs) {
  float least = kNoDrafts;
  double tokens = 1, time = 1 + costs.fixed, best = kLeastGain;
  for (const float chance : chances) {
    tokens += chance / static_cast<double>(sequences);
    time += costs.marginal / sequences;
    if (tokens / time <= best) continue;
    best = tokens / time;
    least = chance;
  }
  return least;
}

void DraftPolicy::Observe(const StepLoad& load, double seconds) {
  if (load.prefills || load.sequences == 0) return;
  Fit& fit = fits_[SizeOf(load)];
  fit.Fade();
  const bool comparable = HasPlainTimeOf(load);
  if (load.drafts == 0) {
    const bool follows = comparable && seconds > plain_seconds_ / kOutlier;
    plain_seconds_ =
        follows ? std::lerp(plain_seconds_, std::min(seconds, plain_seconds_ * kOutlier), 0.3)
                : seconds;
    plain_load_ = load;
    steps_since_plain_ = 0;
    return;
  }
  ++steps_since_plain_;
  const double drafts = static_cast<double>(load.drafts) / load.sequences;
  if (!comparable) return;
  const Costs costs = CostsOf(load);
  const double expected = 1 + costs.fixed + drafts * costs.marginal;
  fit.Add(drafts,
          std::clamp(seconds / plain_seconds_, expected / kOutlier, expected * kOutlier) - 1);
}

}  // namespace lockstep
