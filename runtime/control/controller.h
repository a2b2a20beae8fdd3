// Decides when the engine may step, and under which weights' name. Every pause, weight update and
// sleep goes through here, whichever protocol asked for it, so no step runs on uncommitted weights.
// proto/lockstep/v1/control.proto gives the rules as a client sees them. Thread-safe.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "runtime/control/pause_holds.h"
#include "runtime/control/update_ledger.h"
#include "runtime/engine/engine.h"

namespace lockstep {

// What becomes of the requests in flight: they finish first, end as they stand, or stay.
enum class PauseMode : uint8_t { kWait, kAbort, kKeep };

// One call that writes tensors.
struct WeightUpdate {
  std::string transaction;    // of which it is a part; empty: it is committed by itself
  std::string version;        // empty: the new weights' hash
  bool keep_version = false;  // the served name takes the place of an empty one
  std::string base_hash;      // of the weights that it must find; empty: any
  // Becomes the Regime's update_clock if the call commits. Otherwise a commit adds one to that.
  std::optional<int64_t> clock;
};

// What a transaction's client says as it commits.
struct UpdateCommit {
  std::string version;           // as in WeightUpdate
  bool partial = false;          // tensors that no part has written keep their values
  std::optional<int> parts;      // how many it has sent
  std::optional<int64_t> clock;  // as in WeightUpdate
};

class Controller {
 public:
  using Clock = std::chrono::steady_clock;
  // Whether the caller has gone. A call that is given up while it waits for its turn does nothing,
  // so that it cannot overtake its successor.
  using Abandoned = std::function<bool()>;
  // One of the Executor's writes, which must consult `admit`.
  using Writer = std::function<absl::Status(Executor&, const AdmitPlan& admit)>;

  struct Options {
    std::chrono::seconds idle_limit{300};     // of an open transaction
    std::function<void()> on_change = [] {};  // the health may have changed
    std::function<Clock::time_point()> now = Clock::now;
  };

  struct State {
    std::vector<std::string> pause_holders;
    std::optional<std::string> open_update;
    std::shared_ptr<const WeightIdentity> weights;  // last committed; null if they are not whole
    bool asleep = false;
  };

  // The engine must be new, and outlive it.
  Controller(Engine& engine, Options options);

  // Once it has returned OK, no step runs until that holder resumes, and new requests queue. The
  // hold outlasts a wait that fails.
  absl::Status Pause(const std::string& holder, PauseMode mode, const Abandoned& abandoned);
  absl::Status Resume(const std::string& holder);

  // The calls from here to Maintain take turns.
  //
  // A transaction stops the engine until it ends, and takes the place of one that is open.
  absl::Status BeginUpdate(const std::string& id, const Abandoned& abandoned);
  // Returns nothing for a part, whose failure ends its transaction.
  absl::StatusOr<std::optional<WeightIdentity>> Write(const WeightUpdate& update,
                                                      const Writer& write,
                                                      const Abandoned& abandoned);
  // A commit that finds tensors missing leaves the transaction open.
  absl::StatusOr<WeightIdentity> CommitUpdate(const std::string& id, const UpdateCommit& commit,
                                              const Abandoned& abandoned);
  absl::Status AbortUpdate(const std::string& id, const Abandoned& abandoned);
  // It keeps the KV cache.
  absl::StatusOr<WeightIdentity> Relabel(const std::string& version, const Abandoned& abandoned,
                                         std::optional<int64_t> clock = std::nullopt);
  absl::Status Sleep(bool discard_weights, const Abandoned& abandoned);
  // For work that changes no weight.
  absl::Status Maintain(const std::function<absl::Status(Executor&)>& work,
                        const Abandoned& abandoned);

  // A Writer says when it begins and ends a wait for its client.
  void AwaitClient(bool waiting);
  // Acts on a client's silence. A thread of its own calls it several times a second.
  void CheckSilence();

  // OK if requests are accepted, and no silent client keeps them waiting.
  absl::Status Health() const;
  State state() const;
  // Whether Relabel would succeed now.
  absl::Status CheckRelabel(const std::string& version) const;

 private:
  // Runs `work` in turn, and returns once the engine knows the outcome.
  absl::Status InTurn(const Abandoned& abandoned, const std::function<absl::Status()>& work);
  void ExpireTransaction() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  absl::Status AwaitIdle(const std::string& holder, int64_t serial, const Abandoned& abandoned);

  std::string VersionOf(const WeightUpdate& update) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Admit(const WeightUpdate& update, UpdateLedger::Slots slots) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Accounts for a write whose outcome is `hash`, which is empty for a part.
  absl::StatusOr<std::optional<WeightIdentity>> Record(const WeightUpdate& update,
                                                       UpdateLedger::Slots changed,
                                                       const absl::StatusOr<std::string>& hash)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Tick(std::optional<int64_t> clock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Stalled() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailTransaction(const std::string& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds to a failure what has become of the weights.
  absl::Status WithAftermath(const absl::Status& failure) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Engine& engine_;
  const Options options_;

  Mutex turn_;           // It is taken before the next,
  mutable Mutex mutex_;  // which is never held during a wait.
  PauseHolds holds_ ABSL_GUARDED_BY(mutex_);
  UpdateLedger ledger_ ABSL_GUARDED_BY(mutex_);  // changes only under both locks
  int64_t update_clock_ ABSL_GUARDED_BY(mutex_) = 0;
  bool asleep_ ABSL_GUARDED_BY(mutex_) = false;
  // While a transaction waits for its next call, and while a Writer waits for its client.
  std::optional<Clock::time_point> idle_since_ ABSL_GUARDED_BY(mutex_);
  std::optional<Clock::time_point> waiting_since_ ABSL_GUARDED_BY(mutex_);
  bool was_stalled_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread watchdog_;
};

}  // namespace lockstep
