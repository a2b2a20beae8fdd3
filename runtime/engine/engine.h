// The engine's thread, and how others reach it. That thread owns the batch and the device. Every
// public method may be called from any other, and only those that say so wait for a step.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "runtime/engine/batchers.h"
#include "runtime/engine/validation.h"
#include "runtime/executor/executor.h"

namespace lockstep {

// Whether the engine may step, and what it calls the weights. runtime/control/ decides that.
struct Regime {
  // Unless it is open, new requests queue. In a drain the others run on.
  enum class Flow : uint8_t { kOpen, kDrain, kStop };

  Flow flow = Flow::kOpen;
  absl::Status readiness;  // why no step can run and new requests are refused, if so
  std::shared_ptr<const WeightIdentity> weights;  // null if they are not whole
  int64_t update_clock = 0;  // orders the last update among those of other replicas
};

class Engine {
 public:
  struct Condition : Regime {
    bool busy = false;   // some request has joined the batch and has not ended
    int64_t serial = 0;  // rises with each change

    bool paused() const { return flow == Flow::kStop || (flow == Flow::kDrain && !busy); }
  };

  // `on_fault` is called once, on the engine thread, if the device or a rank fails. The engine then
  // stops.
  Engine(std::unique_ptr<Worker> worker, const EngineOptions& options,
         std::function<void(const absl::Status&)> on_fault,
         const DrafterFactory& make_drafter = MakeDrafter);
  ~Engine() { Stop(); }

  // On success `sink` will be closed, perhaps before these return, and must live until then. On
  // failure it is never used.
  absl::StatusOr<Ticket> Submit(GenerateRequest request, Sink& sink);
  absl::StatusOr<Ticket> Submit(ScoreRequest request, Sink& sink);
  absl::StatusOr<Ticket> Submit(TraceRequest request, Sink& sink);

  // These three act before the next step that has not started, and do nothing to a request that
  // has ended. The first closes the request with CANCELLED.
  void Cancel(Ticket ticket);
  // Ends the samples of every request with that id as they stand, and closes it with OK.
  void Abort(std::string request_id);
  void AbortAll();

  // These two act before the next step too. The second spares the requests that a pause keeps
  // queued.
  void Set(Regime regime);
  void AbortScheduled();

  // These four wait. The first returns once every earlier call has taken effect.
  absl::Status Sync();
  absl::Status ForgetCache();
  // Lends the executor to the calling thread, between two steps. Requests stay, and are
  // computed again if their keys have become useless. One caller at a time may do so.
  absl::Status Lend(const std::function<absl::Status(Executor&)>& work);
  // Returns when the condition is no longer that one, or after the timeout.
  void AwaitChange(const Condition& seen, std::chrono::milliseconds timeout) const;

  // Refuses new requests. `on_idle` is called on the engine thread when the others have ended.
  void Drain(std::function<void()> on_idle);
  // Tells it that a rank has failed.
  void Fail(absl::Status fault);
  // Refuses new requests, aborts the others, and waits for the engine thread.
  void Stop();

  // It takes in every step whose results a sink has seen. A sink must not call it.
  EngineStats stats() const;
  Condition condition() const;
  const ModelInfo& model() const { return executor_.model(); }
  // For use before the first request, or after Stop.
  const Executor& executor() const { return executor_; }

 private:
  enum class State : uint8_t { kOpen, kDraining, kStopping };
  using Work = std::function<void(Batchers&)>;

  // `make_task` is not called for a request that is refused.
  absl::StatusOr<Ticket> Enqueue(Job job, int tasks,
                                 const std::function<std::unique_ptr<Task>(int)>& make_task);
  // Runs `work` on the engine thread, unless the state is past `latest`.
  bool Post(State latest, Work work);
  // The same, and waits for it.
  absl::Status Await(const Work& work);
  void Enter(State state);

  // These run on the engine thread.
  void Loop();
  // Does the work that has been posted, and waits for some unless it `can_step`. False once the
  // engine is stopping.
  bool RunPosted(bool can_step);
  bool CanStep() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(batcher_mutex_);
  // Runs one step. On a device that works beside the host it goes on for as long as it can start
  // the next before that ends, and nothing else asks for the thread. Only a device or a rank can
  // fail it.
  absl::Status RunSteps() ABSL_EXCLUSIVE_LOCKS_REQUIRED(batcher_mutex_);
  // Runs the steps that draft for the next one.
  absl::Status RunDrafting(const std::vector<Batchers::Steps>& drafting);
  bool HasPosted() const;
  // Brings `condition_` up to date, with another regime if one is given.
  void NoteCondition(const Batchers& batchers, std::optional<Regime> regime = std::nullopt);

  Executor executor_;
  const RequestLimits limits_;
  const std::function<void(const absl::Status&)> on_fault_;
  QueueBudget budget_;
  std::atomic<Ticket> last_ticket_ = 0;

  mutable Mutex inbox_mutex_;
  std::vector<Work> inbox_ ABSL_GUARDED_BY(inbox_mutex_);
  State state_ ABSL_GUARDED_BY(inbox_mutex_) = State::kOpen;
  Condition condition_ ABSL_GUARDED_BY(inbox_mutex_);
  CondVar wake_;
  mutable CondVar condition_changed_;

  // The engine thread holds it except while it waits, for work or for the device.
  mutable Mutex batcher_mutex_;
  Batchers batchers_ ABSL_GUARDED_BY(batcher_mutex_);

  // Only the engine thread uses these.
  Condition own_condition_;  // It equals `condition_`.
  absl::Status fault_;
  std::function<void()> on_idle_;
  bool lent_ = false;

  std::thread thread_;
};

}  // namespace lockstep
