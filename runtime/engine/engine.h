// The engine's thread and its door. That thread owns the batch and the device. Every public method
// may be called from any other, and only those that say so wait for a step.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime/engine/batchers.h"
#include "runtime/engine/validation.h"

namespace lockstep {

// What becomes of the requests in flight: they finish first, end as they stand, or stay.
enum class PauseMode : uint8_t { kWait, kAbort, kKeep };

class Engine {
 public:
  struct Condition {
    absl::Status readiness;                         // why new requests are refused, if they are
    std::shared_ptr<const WeightIdentity> weights;  // null if they are not whole
    bool paused = false;
  };

  // `on_fault` is called once, on the engine thread, if the device or a rank fails. The engine then
  // stops.
  Engine(std::unique_ptr<Model> model, const EngineOptions& options,
         std::function<void(const absl::Status&)> on_fault);
  ~Engine() { Stop(); }

  // On success `sink` will be closed, perhaps before these return, and must live until then. On
  // failure it is never used.
  absl::StatusOr<Ticket> Submit(GenerateRequest request, Sink& sink);
  absl::StatusOr<Ticket> Submit(ScoreRequest request, Sink& sink);

  // These three act before the next step that has not started, and do nothing to a request that
  // has ended. The first closes the request with CANCELLED.
  void Cancel(Ticket ticket);
  // Ends the samples of every request with that id as they stand, and closes it with OK.
  void Abort(std::string request_id);
  void AbortAll();

  // These four wait. Once Pause has returned OK, no step runs until Resume, and new requests
  // queue.
  absl::Status Pause(PauseMode mode);
  absl::Status Resume();
  absl::Status ForgetCache();
  // Lends the model and the device to the calling thread, between two steps. Requests stay, and are
  // computed again if their keys have become useless. Callers take turns.
  absl::Status Maintain(const std::function<absl::Status(Model&)>& work);

  // Refuses new requests. `on_idle` is called on the engine thread when the others have ended.
  void Drain(std::function<void()> on_idle);
  // Tells it that a rank has failed.
  void Fail(absl::Status fault);
  // Refuses new requests, aborts the others, and waits for the engine thread.
  void Stop();

  // It takes in every step whose results a sink has seen. A sink must not call it.
  EngineStats stats() const;
  Condition condition() const;
  // Its config, tokenizer and limits may be read from any thread.
  const Model& model() const { return *model_; }

 private:
  enum class State : uint8_t { kOpen, kDraining, kStopping };

  // `make_task` is not called for a request that is refused.
  absl::StatusOr<Ticket> Enqueue(Job job, int tasks,
                                 const std::function<std::unique_ptr<Task>(int)>& make_task);
  // Runs `command` on the engine thread, unless the state is past `latest`.
  bool Post(State latest, std::function<void()> command);
  // The same, and waits for it.
  absl::Status Await(const std::function<void()>& command);
  void Enter(State state);

  // These run on the engine thread.
  void Loop();
  // Waits until there is something to do. False once the engine is stopping.
  bool RunCommands();
  bool CanStep() const;
  // Runs one step. On a device that works beside the host it goes on for as long as it can start
  // the next before that ends, and nothing else asks for the thread. Only a device or a rank can
  // fail it.
  absl::Status RunSteps(std::unique_lock<std::mutex>& batcher_lock);
  bool HasCommands() const;
  void SettlePauses(const absl::Status& status);

  const std::unique_ptr<Model> model_;
  const RequestLimits limits_;
  const std::function<void(const absl::Status&)> on_fault_;
  QueueBudget budget_;
  std::atomic<Ticket> last_ticket_ = 0;

  std::mutex maintenance_mutex_;

  mutable std::mutex inbox_mutex_;  // guards the next three; only the engine thread writes the last
  std::vector<std::function<void()>> inbox_;
  State state_ = State::kOpen;
  Condition condition_;
  std::condition_variable wake_;

  // The engine thread holds it except while it waits, for work or for the device.
  mutable std::mutex batcher_mutex_;
  Batchers batchers_;
  absl::Status fault_;
  std::function<void()> on_idle_;
  std::vector<std::promise<absl::Status>> pauses_;  // that have not taken effect yet
  bool lent_ = false;

  std::thread thread_;
};

}  // namespace lockstep
