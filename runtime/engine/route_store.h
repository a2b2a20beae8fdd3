#pragma once

#include "kernels/device.h"
#include "runtime/engine/scheduler.h"
#include "runtime/executor/step.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// The experts that each row of the KV cache was routed to, on the host. So a token that comes from
// the cache has the routes that it had when it was computed.
class RouteStore {
 public:
  RouteStore(RoutesShape shape, const SchedulingLimits& limits);

  // Takes in a step that has run.
  void Record(const Step& step);

  // Appends [positions, MoE layers, top_k]. The sequence holds those positions' blocks.
  void Read(const Sequence& sequence, int first, int end, std::vector<int32_t>& out) const;

 private:
  using ExpertId = uint16_t;
  static_assert(kMaxExperts <= 1 << 16);

  ExpertId* Row(int64_t row) const {
    return static_cast<ExpertId*>(routes_.get()) + row * layers_ * top_k_;
  }

  const int layers_, top_k_, block_size_;
  // Untouched until it is used, and in huge pages: the GPU waits while a prefill faults them in.
  const Buffer routes_;
};

}  // namespace lockstep
