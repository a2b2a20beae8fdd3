// The rule on temperatures that the sampler and a trainer's log-probs share.
#pragma once

namespace lockstep {

// Dividing by a smaller temperature could overflow a finite logit.
constexpr bool IsGreedy(float temperature) { return temperature < 1e-6f; }

}  // namespace lockstep
