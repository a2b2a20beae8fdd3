#include "runtime/control/controller.h"

#include "absl/strings/str_join.h"
#include "base/log.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kControlTick(100);
// An update has stalled after this share of the idle limit.
constexpr int kStallDivisor = 10;

absl::Status CheckName(const char* field, const std::string& name) {
  constexpr size_t kMaxBytes = 256;
  if (name.size() <= kMaxBytes) return absl::OkStatus();
  return Invalid("%s has %d bytes; the limit is %d", field, name.size(), kMaxBytes);
}

std::string HolderName(const std::string& holder) {
  return holder.empty() ? "the unnamed holder" : Quoted(holder);
}

std::vector<std::string> SlotNames(const TensorTable& table) {
  std::vector<std::string> names;
  names.reserve(table.target_slots());
  for (int slot = 0; slot < table.target_slots(); ++slot) names.push_back(table.slots[slot].name);
  return names;
}

WeightIdentity Named(const std::string& version, const std::string& hash) {
  return {version.empty() ? hash : version, hash};
}

}  // namespace

Controller::Controller(Engine& engine, Options options)
    : engine_(engine),
      options_(std::move(options)),
      ledger_(SlotNames(engine.executor().worker().table()), engine.model().identity),
      watchdog_([this](const std::stop_token& stop) {
        while (SleepUnlessStopped(stop, kControlTick)) CheckSilence();
      }) {}

absl::Status Controller::Pause(const std::string& holder, PauseMode mode,
                               const Abandoned& abandoned) {
  LS_RETURN_IF_ERROR(CheckName("holder", holder));
  MutexLock lock(mutex_);
  LS_ASSIGN_OR_RETURN(const int64_t serial, holds_.Take(holder, mode == PauseMode::kKeep));
  Publish();
  if (mode == PauseMode::kAbort) engine_.AbortScheduled();
  constexpr const char* kModes[] = {"wait", "abort", "keep"};
  LogInfo("paused by %s, in the mode %s", HolderName(holder), kModes[static_cast<int>(mode)]);
  lock.Unlock();
  LS_RETURN_IF_ERROR(engine_.Sync());
  return mode == PauseMode::kKeep ? absl::OkStatus() : AwaitIdle(holder, serial, abandoned);
}

// No request joins the batch while the hold lasts, so an engine that is idle stays so.
absl::Status Controller::AwaitIdle(const std::string& holder, int64_t serial,
                                   const Abandoned& abandoned) {
  while (!abandoned()) {
    const Engine::Condition condition = engine_.condition();
    MutexLock lock(mutex_);
    const PauseHolds::Hold* hold = holds_.Find(holder, serial);
    if (hold == nullptr) return absl::AbortedError("Resume came before the pause took effect");
    if (!condition.busy) return absl::OkStatus();
    if (hold->stops) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the requests in flight cannot finish, since ", HolderName(holder),
          " has paused in the mode keep too; resume first, or give each pause its own holder"));
    }
    lock.Unlock();
    LS_RETURN_IF_ERROR(WithContext(condition.readiness, "the requests in flight cannot finish"));
    engine_.AwaitChange(condition, kControlTick);
  }
  return absl::CancelledError();
}

absl::Status Controller::Resume(const std::string& holder) {
  MutexLock lock(mutex_);
  // The engine would not run either way. A named holder may have nothing to do with the update.
  if (holder.empty() && ledger_.partly_updated()) {
    return absl::FailedPreconditionError(
        ledger_.open()
            ? absl::StrCat("the weights are partly updated until ", Quoted(*ledger_.open()),
                           " is committed")
            : "the weights are partly updated; send the update again, or a complete one");
  }
  if (holds_.Release(holder)) {
    std::vector<std::string> others = holds_.holders();
    std::ranges::transform(others, others.begin(), HolderName);
    if (ledger_.open()) others.push_back("the update " + Quoted(*ledger_.open()));
    LogInfo("resumed by %s%s%s", HolderName(holder), others.empty() ? "" : "; still paused by ",
            absl::StrJoin(others, ", "));
  }
  Publish();
  lock.Unlock();
  return engine_.Sync();
}

absl::Status Controller::BeginUpdate(const std::string& id, const Abandoned& abandoned) {
  if (id.empty()) return Invalid("update_id is empty");
  LS_RETURN_IF_ERROR(CheckName("update_id", id));
  return InTurn(abandoned, [&] {
    const MutexLock lock(mutex_);
    FailTransaction(absl::StrCat("the update ", Quoted(id), " began in its place"));
    ledger_.Begin(id);
    idle_since_ = options_.now();
    LogInfo("the update %s has begun; paused until it ends", Quoted(id));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::optional<WeightIdentity>> Controller::Write(const WeightUpdate& update,
                                                                const Writer& write,
                                                                const Abandoned& abandoned) {
  std::vector<int> slots;
  const AdmitPlan admit = [&](const LoadPlan& plan) {
    for (const LoadPlan::Read& read : plan.reads) slots.push_back(read.slot);
    const MutexLock lock(mutex_);
    if (ledger_.open() == update.transaction) idle_since_.reset();
    return Admit(update, slots);
  };
  std::optional<WeightIdentity> committed;
  const auto work = [&](Executor& executor) {
    const Clock::time_point start = options_.now();
    const int64_t epoch = executor.worker().cache_epoch();
    const auto hash = [&]() -> absl::StatusOr<std::string> {
      LS_RETURN_IF_ERROR(write(executor, admit));
      return update.transaction.empty() ? executor.HashWeights() : std::string();
    }();
    if (executor.worker().cache_epoch() == epoch) slots.clear();

    const MutexLock lock(mutex_);
    LS_ASSIGN_OR_RETURN(committed, Record(update, slots, hash));
    if (committed) {
      LogInfo("updated to %s, hash %s, in %.2f s", Quoted(committed->version), committed->hash,
              std::chrono::duration<double>(options_.now() - start).count());
    }
    return absl::OkStatus();
  };
  LS_RETURN_IF_ERROR(Maintain(work, abandoned));
  return committed;
}

absl::StatusOr<std::optional<WeightIdentity>> Controller::Record(
    const WeightUpdate& update, UpdateLedger::Slots changed,
    const absl::StatusOr<std::string>& hash) {
  const bool lone = update.transaction.empty();
  if (lone && !changed.empty()) FailTransaction("a complete update took its place");
  if (!hash.ok()) {
    ledger_.Owe(changed);
    if (ledger_.open() == update.transaction) {
      FailTransaction(absl::StrCat("a part failed: ", hash.status().message()));
    }
    absl::Status failure = WithAftermath(hash.status());
    LogWarning("update %s failed: %s", Quoted(lone ? update.version : update.transaction),
               failure.message());
    return failure;
  }
  if (!lone) {
    ledger_.AddPart(changed);
    idle_since_ = options_.now();
    return std::nullopt;
  }
  WeightIdentity weights = Named(VersionOf(update), *hash);
  ledger_.CommitLone(changed, weights);
  Tick(update.clock);
  return weights;
}

std::string Controller::VersionOf(const WeightUpdate& update) const {
  return update.keep_version && update.version.empty() ? ledger_.given_name() : update.version;
}

absl::Status Controller::Admit(const WeightUpdate& update, UpdateLedger::Slots slots) const {
  LS_RETURN_IF_ERROR(CheckName("weight_version", update.version));
  const bool has_base = !update.base_hash.empty();
  if (has_base) {
    LS_RETURN_IF_ERROR(CheckName("base_weight_hash", update.base_hash));
    LS_RETURN_IF_ERROR(ledger_.CheckBase(update.base_hash));
  }
  if (update.transaction.empty()) {
    // A part may hold none: a trainer's bucket may have only multi-token prediction layers.
    if (slots.empty()) {
      return Invalid(
          "the update holds none of the model's tensors; those of an MTP head count only if the "
          "daemon drafts with it");
    }
    return ledger_.AdmitLone(slots, VersionOf(update), has_base || engine_.condition().paused());
  }
  if (!update.version.empty()) return Invalid("a part has no weight_version; its commit gives one");
  return ledger_.CheckOpen(update.transaction);
}

absl::StatusOr<WeightIdentity> Controller::CommitUpdate(const std::string& id,
                                                        const UpdateCommit& commit,
                                                        const Abandoned& abandoned) {
  const std::string& version = commit.version;
  LS_RETURN_IF_ERROR(CheckName("weight_version", version));
  WeightIdentity committed;
  const auto work = [&](Executor& executor) {
    MutexLock lock(mutex_);
    // Clients repeat a call whose answer they missed.
    if (const auto earlier = ledger_.CommittedBy(id);
        earlier && (version.empty() || version == earlier->version)) {
      committed = *earlier;
      if (commit.clock) Tick(commit.clock);
      return absl::OkStatus();
    }
    LS_RETURN_IF_ERROR(WithAftermath(ledger_.CheckOpen(id)));
    if (commit.parts && *commit.parts != ledger_.parts()) {
      FailTransaction(
          absl::StrCat(*commit.parts, " parts were sent, and ", ledger_.parts(), " were written"));
      return WithAftermath(ledger_.CheckOpen(id));
    }
    LS_RETURN_IF_ERROR(WithContext(ledger_.CheckCommit(commit.partial), "the update stays open"));
    lock.Unlock();
    const absl::StatusOr<std::string> hash = executor.HashWeights();
    const MutexLock relock(mutex_);
    if (!hash.ok()) {
      FailTransaction(absl::StrCat("its commit failed: ", hash.status().message()));
      return WithAftermath(hash.status());
    }
    committed = Named(version, *hash);
    ledger_.Commit(committed);
    Tick(commit.clock);
    idle_since_.reset();
    LogInfo("updated to %s, hash %s, by the update %s", Quoted(committed.version), committed.hash,
            Quoted(id));
    return absl::OkStatus();
  };
  LS_RETURN_IF_ERROR(Maintain(work, abandoned));
  return committed;
}

absl::Status Controller::AbortUpdate(const std::string& id, const Abandoned& abandoned) {
  return InTurn(abandoned, [&] {
    const MutexLock lock(mutex_);
    if (ledger_.open() == id) FailTransaction("its client aborted it");
    return absl::OkStatus();
  });
}

absl::Status Controller::CheckRelabel(const std::string& version) const {
  LS_RETURN_IF_ERROR(CheckName("weight_version", version));
  const State now = state();
  if (now.open_update) {
    return absl::AbortedError(absl::StrCat("the update ", Quoted(*now.open_update),
                                           " is open, and its commit names the weights"));
  }
  if (now.weights == nullptr) return absl::FailedPreconditionError("the weights are not whole");
  return absl::OkStatus();
}

absl::StatusOr<WeightIdentity> Controller::Relabel(const std::string& version,
                                                   const Abandoned& abandoned,
                                                   std::optional<int64_t> clock) {
  WeightIdentity named;
  LS_RETURN_IF_ERROR(InTurn(abandoned, [&]() -> absl::Status {
    LS_RETURN_IF_ERROR(CheckRelabel(version));
    const MutexLock lock(mutex_);
    named = Named(version, ledger_.weights()->hash);
    ledger_.Relabel(named.version);
    Tick(clock);
    LogInfo("the weights with the hash %s are now called %s", named.hash, Quoted(named.version));
    return absl::OkStatus();
  }));
  return named;
}

absl::Status Controller::Sleep(bool discard_weights, const Abandoned& abandoned) {
  const auto work = [&](Executor& executor) {
    if (discard_weights) {
      const MutexLock lock(mutex_);
      FailTransaction("a sleep at level 2 dropped the weights");
      ledger_.Discard();
    }
    return executor.Sleep(discard_weights);
  };
  return Maintain(work, abandoned);
}

absl::Status Controller::Maintain(const std::function<absl::Status(Executor&)>& work,
                                  const Abandoned& abandoned) {
  return InTurn(abandoned, [&] {
    return engine_.Lend([&](Executor& executor) {
      executor.GiveUpIf(abandoned);
      absl::Status status = work(executor);
      executor.GiveUpIf(nullptr);

      const MutexLock lock(mutex_);
      if (std::exchange(asleep_, executor.worker().asleep()) != asleep_) {
        LogInfo("%s", asleep_ ? "asleep until Wake is called" : "awake");
      }
      Publish();  // before the engine has the executor back
      return status;
    });
  });
}

absl::Status Controller::InTurn(const Abandoned& abandoned,
                                const std::function<absl::Status()>& work) {
  const MutexLock turn(turn_);
  if (abandoned()) return absl::CancelledError();
  absl::Status status = work();
  {
    const MutexLock lock(mutex_);
    Publish();
  }
  status.Update(engine_.Sync());
  options_.on_change();
  return status;
}

void Controller::AwaitClient(bool waiting) {
  const MutexLock lock(mutex_);
  waiting_since_ = waiting ? std::optional(options_.now()) : std::nullopt;
}

void Controller::CheckSilence() {
  // The call that has the turn may be the transaction's next.
  if (turn_.TryLock()) {
    ExpireTransaction();
    turn_.Unlock();
  }
  MutexLock lock(mutex_);
  const bool stalled = Stalled();
  const bool changed = std::exchange(was_stalled_, stalled) != stalled;
  lock.Unlock();
  if (changed) options_.on_change();
}

void Controller::ExpireTransaction() {
  MutexLock lock(mutex_);
  if (!idle_since_ || options_.now() - *idle_since_ < options_.idle_limit) return;
  FailTransaction("its client was silent for --update-idle-seconds");
  Publish();
  lock.Unlock();
  engine_.Sync().IgnoreError();
  options_.on_change();
}

void Controller::Tick(std::optional<int64_t> clock) {
  update_clock_ = clock.value_or(update_clock_ + 1);
}

bool Controller::Stalled() const {
  const Clock::time_point cutoff =
      options_.now() - Clock::duration(options_.idle_limit) / kStallDivisor;
  return (idle_since_ && *idle_since_ <= cutoff) || (waiting_since_ && *waiting_since_ <= cutoff);
}

absl::Status Controller::Health() const {
  LS_RETURN_IF_ERROR(engine_.condition().readiness);
  const MutexLock lock(mutex_);
  return Stalled() ? absl::UnavailableError("a weight update is waiting for a silent client")
                   : absl::OkStatus();
}

Controller::State Controller::state() const {
  const MutexLock lock(mutex_);
  return {holds_.holders(), ledger_.open(), ledger_.weights(), asleep_};
}

void Controller::FailTransaction(const std::string& why) {
  if (!ledger_.open()) return;
  const std::string id = *ledger_.open();
  ledger_.Fail(absl::AbortedError(why));
  idle_since_.reset();
  LogWarning("the update %s has ended: %s", Quoted(id), why);
}

absl::Status Controller::WithAftermath(const absl::Status& failure) const {
  return WithContext(failure, ledger_.weights() != nullptr
                                  ? "the weights are unchanged"
                                  : "nothing is served until a complete update succeeds");
}

void Controller::Publish() {
  using enum Regime::Flow;
  Regime regime{.weights = ledger_.weights(), .update_clock = update_clock_};
  if (!holds_.empty()) regime.flow = kDrain;
  if (holds_.any_stops() || ledger_.open()) regime.flow = kStop;
  if (asleep_) {
    regime.readiness = absl::UnavailableError("asleep until Wake is called");
  } else if (regime.weights == nullptr) {
    regime.readiness =
        absl::UnavailableError("the weights are not whole until a complete update succeeds");
  }
  engine_.Set(std::move(regime));
}

}  // namespace lockstep
