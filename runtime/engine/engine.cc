#include "runtime/engine/engine.h"

#include <algorithm>
#include <future>

#include "base/status.h"
#include "runtime/engine/random.h"
#include "runtime/executor/steps.h"

namespace lockstep {
namespace {

absl::Status Stopping() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace

Engine::Engine(std::unique_ptr<Model> model, const EngineOptions& options,
               std::function<void(const absl::Status&)> on_fault)
    : model_(std::move(model)),
      limits_(LimitsOf(*model_)),
      on_fault_(std::move(on_fault)),
      budget_(options),
      condition_{{.weights = model_->identity}},
      batchers_(*model_, options.prefix_caching),
      thread_([this] { Loop(); }) {}

absl::StatusOr<Ticket> Engine::Submit(GenerateRequest request, Sink& sink) {
  LS_RETURN_IF_ERROR(Validate(request, limits_));
  const int length = static_cast<int>(request.prompt.size());
  SamplingParams& params = request.sampling;
  if (!params.seed) params.seed = FreshSeed();
  if (!params.max_tokens) params.max_tokens = limits_.max_model_len - length;
  std::vector<int32_t>& stops = params.stop_token_ids;
  if (!params.ignore_eos) {
    std::ranges::copy(model_->config.eos_token_ids, std::back_inserter(stops));
  }
  std::ranges::sort(stops);
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  LS_RETURN_IF_ERROR(ValidateMinTokens(params, limits_.vocab_size));

  const auto shared = std::make_shared<const GenerateRequest>(std::move(request));
  return Enqueue({shared->id, &sink, length}, shared->sampling.n, [&](int index) {
    return MakeSampleTask(shared, index, limits_.vocab_size, model_->tokenizer.get());
  });
}

absl::StatusOr<Ticket> Engine::Submit(ScoreRequest request, Sink& sink) {
  LS_RETURN_IF_ERROR(Validate(request, limits_));
  const int length = static_cast<int>(request.token_ids.size());
  return Enqueue({"", &sink, length}, length > 1 ? 1 : 0,
                 [&](int) { return MakeScoreTask(std::move(request), limits_.vocab_size); });
}

absl::StatusOr<Ticket> Engine::Enqueue(Job job, int tasks,
                                       const std::function<std::unique_ptr<Task>(int)>& make_task) {
  LS_RETURN_IF_ERROR(condition().readiness);
  LS_ASSIGN_OR_RETURN(job.share, budget_.Claim(tasks, job.prompt_tokens));
  for (int index = 0; index < tasks; ++index) job.tasks.push_back(make_task(index));
  const Ticket ticket = ++last_ticket_;
  auto add = [this, ticket, moved = std::make_shared<Job>(std::move(job))] {
    batchers_.Add(ticket, std::move(*moved));
  };
  if (!Post(State::kOpen, std::move(add))) return Stopping();
  return ticket;
}

void Engine::Cancel(Ticket ticket) {
  Post(State::kDraining, [this, ticket] {
    batchers_.Each(&Batcher::Close, ticket, absl::CancelledError("the request was cancelled"));
  });
}

void Engine::Abort(std::string request_id) {
  Post(State::kDraining,
       [this, id = std::move(request_id)] { batchers_.Each(&Batcher::Abort, id); });
}

void Engine::AbortAll() {
  Post(State::kDraining, [this] {
    batchers_.Each(&Batcher::AbortAll, absl::AbortedError("the request was aborted"));
  });
}

void Engine::Set(Regime regime) {
  Post(State::kDraining, [this, regime = std::move(regime)] {
    batchers_.Each(&Batcher::HoldBack, regime.flow != Regime::Flow::kOpen);
    batchers_.Each(&Batcher::SetWeights, regime.weights);
    NoteCondition(regime);
  });
}

void Engine::AbortScheduled() {
  Post(State::kDraining, [this] {
    batchers_.Each(&Batcher::AbortScheduled);
    NoteCondition();
  });
}

absl::Status Engine::Sync() {
  return Await([] {});
}

absl::Status Engine::ForgetCache() {
  return Await([&] { batchers_.Each(&Batcher::ForgetCache); });
}

absl::Status Engine::Lend(const std::function<absl::Status(Model&)>& work) {
  LS_RETURN_IF_ERROR(Await([&] { lent_ = true; }));
  const int64_t epoch = model_->cache_epoch;
  absl::Status status = work(*model_);
  status.Update(Await([&] {
    lent_ = false;
    if (model_->cache_epoch != epoch) batchers_.Each(&Batcher::Restart);
  }));
  return status;
}

void Engine::AwaitChange(const Condition& seen, std::chrono::milliseconds timeout) const {
  std::unique_lock lock(inbox_mutex_);
  condition_changed_.wait_for(lock, timeout, [&] { return condition_.serial != seen.serial; });
}

void Engine::Drain(std::function<void()> on_idle) {
  Enter(State::kDraining);
  Post(State::kDraining, [this, on_idle = std::move(on_idle)] { on_idle_ = on_idle; });
}

void Engine::Fail(absl::Status fault) {
  Post(State::kDraining, [this, fault = std::move(fault)] { fault_.Update(fault); });
}

void Engine::Stop() {
  Enter(State::kStopping);
  if (thread_.joinable()) thread_.join();
}

EngineStats Engine::stats() const {
  const std::lock_guard lock(batcher_mutex_);
  EngineStats stats = batchers_.stats();
  stats.refused_requests = budget_.refusals();
  stats.kernels = model_->backend->device().ProfiledKernels();
  return stats;
}

Engine::Condition Engine::condition() const {
  const std::lock_guard lock(inbox_mutex_);
  return condition_;
}

bool Engine::Post(State latest, std::function<void()> command) {
  const std::lock_guard lock(inbox_mutex_);
  if (state_ > latest) return false;
  inbox_.push_back(std::move(command));
  wake_.notify_one();
  return true;
}

absl::Status Engine::Await(const std::function<void()>& command) {
  const auto task = std::make_shared<std::packaged_task<void()>>(command);
  const std::future<void> done = task->get_future();
  if (!Post(State::kDraining, [task] { (*task)(); })) return Stopping();
  done.wait();
  return absl::OkStatus();
}

void Engine::Enter(State state) {
  const std::lock_guard lock(inbox_mutex_);
  state_ = std::max(state_, state);
  wake_.notify_one();
}

void Engine::Loop() {
  while (RunCommands()) {
    std::unique_lock lock(batcher_mutex_);
    if (fault_.ok() && CanStep()) fault_ = RunSteps(lock);
    if (!fault_.ok()) Enter(State::kStopping);
    NoteCondition();
    if (batchers_.idle() && on_idle_) std::exchange(on_idle_, nullptr)();
  }
  const std::lock_guard lock(batcher_mutex_);
  NoteCondition(Regime{condition_.flow, Stopping(), condition_.weights});
  if (fault_.ok()) return batchers_.Each(&Batcher::AbortAll, Stopping());
  batchers_.Each(&Batcher::CloseAll, absl::UnavailableError(fault_.message()));
  on_fault_(fault_);
}

bool Engine::RunCommands() {
  std::unique_lock inbox_lock(inbox_mutex_);
  wake_.wait(inbox_lock,
             [&] { return state_ == State::kStopping || !inbox_.empty() || CanStep(); });
  const std::vector<std::function<void()>> commands = std::exchange(inbox_, {});
  const bool stopping = state_ == State::kStopping;
  inbox_lock.unlock();
  const std::lock_guard lock(batcher_mutex_);
  for (const std::function<void()>& command : commands) command();
  return !stopping;
}

absl::Status Engine::RunSteps(std::unique_lock<std::mutex>& batcher_lock) {
  Batchers::Steps steps = batchers_.Plan();
  batcher_lock.unlock();
  StartSteps(*model_, steps);
  batcher_lock.lock();
  while (!steps.empty()) {
    Batchers::Steps next;
    if (model_->backend->device().Queues() && !HasCommands()) next = batchers_.PlanAhead();
    batcher_lock.unlock();
    if (!next.empty()) StartSteps(*model_, next);
    const absl::Status status = FinishSteps(*model_, steps);
    batcher_lock.lock();
    LS_RETURN_IF_ERROR(status);
    batchers_.Absorb(steps);
    steps = std::move(next);
  }
  return absl::OkStatus();
}

bool Engine::HasCommands() const {
  const std::lock_guard lock(inbox_mutex_);
  return state_ == State::kStopping || !inbox_.empty();
}

bool Engine::CanStep() const {
  return batchers_.has_work() && !lent_ && condition_.flow != Regime::Flow::kStop &&
         condition_.readiness.ok();
}

void Engine::NoteCondition(std::optional<Regime> regime) {
  const bool busy = batchers_.has_work();
  if (!regime && busy == condition_.busy) return;
  const std::lock_guard lock(inbox_mutex_);
  if (regime) static_cast<Regime&>(condition_) = *std::move(regime);
  condition_.busy = busy;
  ++condition_.serial;
  condition_changed_.notify_all();
}

}  // namespace lockstep
