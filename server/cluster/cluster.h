// This process's place among the ranks: how they start, and how they end together.
#pragma once

#include <thread>

#include "base/mutex.h"
#include "runtime/parallel/group.h"
#include "server/cluster/local_ranks.h"
#include "server/cluster/rank_links.h"

namespace lockstep {

class Cluster {
 public:
  using OnFault = std::function<void(const absl::Status&)>;

  // The options must outlive it.
  Cluster(const ServerOptions& options, std::function<void()> on_drain);
  ~Cluster();

  // Starts this host's other ranks and waits for all. Without a layout of ranks the group is this
  // process alone.
  absl::StatusOr<std::shared_ptr<Group>> Join();

  // When a rank is lost this is called, once and on any thread, so that requests can fail with the
  // reason. A moment later the process ends with status 1, whatever its threads are waiting for.
  void SetOnFault(OnFault on_fault);
  // It ends in the same way if it is still there some time after this.
  void Leave();
  absl::Status fault();
  // From now on the other ranks are expected to end.
  void Part();
  void Drain() { links_->Drain(); }

 private:
  void Fail(const absl::Status& fault);
  bool Failed() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !fault_.ok() && !parting_; }
  void EndInTime();

  const ServerOptions& options_;
  const std::function<void()> on_drain_;

  Mutex mutex_;
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);
  OnFault on_fault_ ABSL_GUARDED_BY(mutex_);
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
  bool parting_ ABSL_GUARDED_BY(mutex_) = false;
  bool over_ ABSL_GUARDED_BY(mutex_) = false;  // it is being destroyed
  CondVar changed_;

  LocalRanks children_;
  std::unique_ptr<RankLinks> links_;
  std::jthread last_resort_;
};

}  // namespace lockstep
