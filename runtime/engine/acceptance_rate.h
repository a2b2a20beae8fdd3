#pragma once

namespace lockstep {

// How often drafts of one kind have lately been right.
class AcceptanceRate {
 public:
  void Observe(bool right) {
    Fade(1 / kRemembered);
    right_ += right ? 1 : 0;
    ++all_;
  }

  // Forgets that share of what it has seen.
  void Fade(float share) {
    right_ -= right_ * share;
    all_ -= all_ * share;
  }

  // It moves from `prior` to the observed share as observations come in.
  float Estimate(float prior) const {
    return (right_ + prior * kPriorWeight) / (all_ + kPriorWeight);
  }

 private:
  static constexpr float kRemembered = 128;  // observations, as is the next
  static constexpr float kPriorWeight = 2;

  float right_ = 0;
  float all_ = 0;
};

}  // namespace lockstep
