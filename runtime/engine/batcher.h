// Continuous batching: the requests in flight in one group of ranks, and the steps that advance
// them. Single-threaded.
#pragma once

#include <map>
#include <set>

#include "runtime/engine/draft_policy.h"
#include "runtime/engine/drafter.h"
#include "runtime/engine/queue_budget.h"
#include "runtime/engine/stats.h"
#include "runtime/engine/task.h"
#include "runtime/executor/model_info.h"

namespace lockstep {

// Names an accepted request. Never 0.
using Ticket = uint64_t;

struct Job {
  std::string id;
  Sink* sink = nullptr;
  int prompt_tokens = 0;
  bool shares_prefixes = true;  // with other jobs, if prefix caching is on
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  QueueBudget::Share share;
  std::shared_ptr<const int> place;  // shared by the jobs with this prompt, among several batchers
  std::vector<std::unique_ptr<Task>> tasks;  // null once done
  int unfinished = 0;
  bool scheduled = false;
};

class Batcher {
 public:
  // The references must outlive it. It counts what becomes of its requests into `stats`. Without
  // a drafter it does not speculate.
  Batcher(const ModelInfo& model, bool prefix_caching, std::unique_ptr<Drafter> drafter,
          EngineStats& stats);

  void Add(Ticket ticket, Job job);
  // These do nothing to a request that has ended.
  void Close(Ticket ticket, absl::Status status);
  void Abort(const std::string& request_id);
  // Requests that have no partial result close with `status`.
  void AbortAll(const absl::Status& status);
  void CloseAll(const absl::Status& status);

  // While it is on, new requests wait outside the schedule.
  void HoldBack(bool hold);
  void AbortScheduled();
  void ForgetCache() { scheduler_.ForgetCache(); }
  // Labels the steps from now on. It is null if none can run.
  void SetWeights(std::shared_ptr<const WeightIdentity> weights) { weights_ = std::move(weights); }
  // Every sequence is computed again.
  void Restart();

  bool idle() const { return jobs_.empty(); }
  bool has_work() const { return !scheduler_.idle(); }
  int sequences() const { return scheduler_.running() + scheduler_.waiting() + held_back_; }
  int CachedTokens(std::span<const int32_t> prompt) const;

  // Chooses the next step's chunks, and proposes drafts for them. Until the caller has absorbed
  // every step that follows, it calls nothing but these.
  DraftOffer Schedule();
  // Takes the drafts that have that chance or more, and adds their number to `load`. Returns the
  // most of any sequence.
  int TakeDrafts(float least_chance, StepLoad& load);
  // As Drafter::PlanStep. The caller runs these steps first.
  Step* PlanDrafting(int depth);
  // The step itself, which is empty without work.
  Step& Plan();
  // What Schedule is likely to offer after the step that is running.
  DraftOffer Foresee();
  // Whether the step after the one that is running is sure to be one more token for each sequence.
  bool ReserveOverlapped();
  // That step. A sample that turns out to have ended wastes its row.
  Step& PlanOverlapped();
  // Takes in the oldest step.
  void Absorb();

  // Adds the state of its queue and its cache.
  void AddGauges(EngineStats& stats) const;

 private:
  // A task in a step, which may end before its turn.
  struct Member {
    Ticket ticket = 0;
    int slot = 0;
    int row = 0;  // of the last token of its chunk
  };

  struct Planned {
    Step step;
    std::vector<Member> tasks;
  };

  // Null if it has ended.
  Task* Find(const Member& member) const;
  void Enter(Job& job);
  void Begin(Task& task);
  // Adds a task that decodes to the offer, with what it proposes in `drafts`.
  void Offer(const Task& task, Drafts& drafts, DraftOffer& offer);
  // False if the task's logits gave no distribution.
  bool AbsorbTask(const Member& member);
  // Starts such a task again, on blocks of its own and without drafts, unless it ran that way.
  bool Retry(Task& task);
  void StopSpeculating(Task& task);
  absl::Status Deliver(const Job& job, Task& task, Delta& delta);
  void AbortJob(Ticket ticket, const absl::Status& unfinishable);
  void Retire(Job& job, int slot);

  const bool prefix_caching_;
  const int max_drafts_;
  const bool has_mtp_;
  const std::unique_ptr<Drafter> drafter_;
  Scheduler scheduler_;
  RouteStore routes_;
  PrefixId last_scope_ = 0;
  std::shared_ptr<const WeightIdentity> weights_;
  bool holding_back_ = false;
  int held_back_ = 0;  // sequences
  std::map<Ticket, Job> jobs_;
  std::set<std::pair<std::string, Ticket>> named_;  // the jobs that have an id

  std::unique_ptr<Planned> oldest_ = std::make_unique<Planned>();
  std::unique_ptr<Planned> overlapped_ = std::make_unique<Planned>();  // unused if it has no tasks
  Delta delta_;
  int draft_room_ = 0;  // in the step that is being planned
  std::chrono::steady_clock::time_point now_;
  EngineStats& stats_;
};

}  // namespace lockstep
