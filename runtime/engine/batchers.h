// A batcher for each tensor-parallel group, all on rank 0. A request stays where it is placed, and
// the groups step together. Single-threaded.
#pragma once

#include <deque>
#include <map>

#include "runtime/engine/batcher.h"

namespace lockstep {

class Batchers {
 public:
  using Steps = std::vector<Step*>;  // by group

  // The model must outlive it.
  Batchers(const ModelInfo& model, bool prefix_caching, const DrafterFactory& make_drafter);

  void Add(Ticket ticket, Job job);
  // Calls a method of Batcher on each.
  template <typename Method, typename... Arguments>
  void Each(Method method, const Arguments&... arguments) {
    for (Batcher& batcher : batchers_) (batcher.*method)(arguments...);
  }

  bool idle() const { return std::ranges::all_of(batchers_, &Batcher::idle); }
  bool has_work() const { return std::ranges::any_of(batchers_, &Batcher::has_work); }

  // Requires work. Schedules the next steps, and returns those that must run first, to draft.
  std::vector<Steps> Schedule();
  // As Batcher's. PlanOverlapped gives no steps unless every group can, and drafts would not pay.
  Steps Plan();
  Steps PlanOverlapped();
  void Absorb(const Steps& oldest);

  EngineStats stats() const;

 private:
  std::shared_ptr<const int> Place(std::span<const int32_t> prompt);
  void Count(const Steps& steps);
  // As DraftPolicy's, unless every draft is to be verified.
  float LeastChance(DraftOffer offer) const;

  const RoutesShape routes_;
  EngineStats stats_;
  std::vector<int32_t> counts_;  // of each expert in one layer of one step; zeros between uses
  std::map<uint64_t, std::weak_ptr<const int>> places_;  // of the prompts in flight, by their hash
  std::deque<Batcher> batchers_;

  const bool adaptive_;
  DraftPolicy policy_;
  std::deque<StepLoad> loads_;  // of the steps that have not been absorbed, the oldest first
  std::chrono::steady_clock::time_point oldest_began_;  // or its turn came, if it overlaps another
};

}  // namespace lockstep
