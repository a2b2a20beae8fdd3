// The policy against simulated devices, whose step times are given by a formula.

#include "runtime/engine/draft_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace lockstep {
namespace {

struct Situation {
  int sequences = 1;
  double fixed = 0;  // These two are as in draft_policy.h.
  double marginal = 0;
  float rate = 0;         // of acceptance
  bool prefills = false;  // in every step

  static constexpr int kDrafts = 8;  // on offer for each sequence

  double Time(int drafts) const { return drafts > 0 ? 1 + fixed + marginal * drafts : 1; }
  double Tokens(int drafts) const { return (1 - std::pow(rate, drafts + 1)) / (1 - rate); }
  double BestSpeed() const {
    double best = 0;
    for (int drafts = 0; drafts <= kDrafts; ++drafts) {
      best = std::max(best, Tokens(drafts) / Time(drafts));
    }
    return best;
  }
};

// Returns its speed as a share of that of the best fixed number of drafts. The policy sees times
// that are off by a tenth, and now and then ten times too long.
double Efficiency(DraftPolicy& policy, const Situation& situation, int steps, uint32_t seed = 0) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> noise(0.9, 1.1);
  double tokens = 0, time = 0;
  for (int step = 0; step < steps; ++step) {
    StepLoad load{situation.sequences, int64_t{situation.sequences} * (500 + step),
                  situation.prefills};
    std::vector<float> chances;
    for (int depth = 1; depth <= Situation::kDrafts; ++depth) {
      chances.insert(chances.end(), load.sequences,
                     static_cast<float>(std::pow(situation.rate, depth)));
    }
    const float least = policy.LeastChance({load, chances});
    load.drafts = static_cast<int>(
        std::ranges::count_if(chances, [&](float chance) { return chance >= least; }));
    const int drafts = load.drafts / load.sequences;
    policy.Observe(load, situation.Time(drafts) * noise(random) * (random() % 50 == 0 ? 10 : 1));
    tokens += situation.Tokens(drafts);
    time += situation.Time(drafts);
  }
  return tokens / time / situation.BestSpeed();
}

TEST(DraftPolicy, ComesNearTheBestLengthOnAnyDevice) {
  for (const double fixed : {0.0, 0.3}) {
    for (const double marginal : {0.01, 0.1, 0.3, 1.0}) {
      for (const float rate : {0.05f, 0.4f, 0.7f, 0.95f}) {
        DraftPolicy policy;
        EXPECT_GT(Efficiency(policy, {4, fixed, marginal, rate}, 3000), 0.92)
            << fixed << " " << marginal << " " << rate;
      }
    }
  }
}

TEST(DraftPolicy, AllButStopsWhenTheBatchIsBoundByCompute) {
  for (const float rate : {0.3f, 0.6f, 0.8f}) {
    DraftPolicy policy;
    EXPECT_GT(Efficiency(policy, {32, 0, 1, rate}, 1000), 0.97) << rate;
  }
}

TEST(DraftPolicy, StepsWithPrefillsTakeDraftsOnlyOnceOthersHaveShownThemCheap) {
  DraftPolicy policy;
  EXPECT_EQ(Efficiency(policy, {32, 0, 1, 0.6f, true}, 100), 1);
  Efficiency(policy, {32, 0, 0.05, 0.8f}, 100);
  EXPECT_GT(Efficiency(policy, {32, 0, 0.05, 0.8f, true}, 100), 0.9);
}

TEST(DraftPolicy, ALargeBatchDoesNotKeepTheTailFromSpeculating) {
  DraftPolicy policy;
  Efficiency(policy, {64, 0, 1, 0.8f}, 1000);
  EXPECT_GT(Efficiency(policy, {2, 0, 0.05, 0.8f}, 100), 0.9);
}

TEST(DraftPolicy, NoticesThatDraftsHaveBecomeCheap) {
  DraftPolicy policy;
  Efficiency(policy, {8, 0, 1, 0.7f}, 1000);
  Efficiency(policy, {8, 0, 0.05, 0.7f}, 500);
  EXPECT_GT(Efficiency(policy, {8, 0, 0.05, 0.7f}, 500), 0.92);
}

}  // namespace
}  // namespace lockstep
