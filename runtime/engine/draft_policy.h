// Chooses which drafts a step verifies, so as to give the most tokens a second.
//
// A step with d drafts for each of its sequences takes 1 + fixed + d * marginal times as long as
// one without. The marginal cost is near 0 while the device waits for memory, and near 1 once it is
// bound by compute. Both costs are fitted to the times of recent steps, for each size of batch.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace lockstep {

// Of the steps of all batchers together.
struct StepLoad {
  int sequences = 0;      // that decode
  int64_t keys = 0;       // that those have
  bool prefills = false;  // whether the step has other chunks too
  int drafts = 0;
};

// A step without its drafts, and the chances of those that it could take.
struct DraftOffer {
  StepLoad load;
  std::vector<float> chances;

  // Leaves no more than `room` chances, the greatest.
  void Limit(int room);
  // Adds another batcher's.
  void Join(const DraftOffer& other);
};

class DraftPolicy {
 public:
  static constexpr float kNoDrafts = std::numeric_limits<float>::infinity();

  // The least chance of being accepted for which a draft is worth verifying.
  float LeastChance(DraftOffer offer) const;

  // Takes in a step and its time, which includes any drafting.
  void Observe(const StepLoad& load, double seconds);

 private:
  struct Costs {
    double fixed = 0;
    double marginal = 0;
  };

  // Weighted least squares of y = fixed + x * marginal. It forgets, and so returns to a hopeful
  // prior, which makes the policy try again now and then what it had given up.
  class Fit {
   public:
    void Add(double x, double y);
    void Fade();
    Costs Solve(double prior_marginal) const;

   private:
    double weight_ = 0, x_ = 0, xx_ = 0, y_ = 0, xy_ = 0;  // sums
  };

  // LeastChance for those costs. The chances are in descending order.
  static float BestCut(std::span<const float> chances, int sequences, Costs costs);
  static int SizeOf(const StepLoad& load);
  Costs CostsOf(const StepLoad& load) const;
  bool HasPlainTimeOf(const StepLoad& load) const;

  std::array<Fit, 32> fits_;  // by SizeOf
  // The last steps without drafts, with which the others are compared.
  StepLoad plain_load_;
  double plain_seconds_ = 0;
  int steps_since_plain_ = 0;
};

}  // namespace lockstep
