#include "runtime/engine/engine.h"

#include <algorithm>
#include <future>
#include <set>

#include "base/status.h"
#include "runtime/engine/random.h"

namespace lockstep {
namespace {

absl::Status Stopping() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace

Engine::Engine(std::unique_ptr<Worker> worker, const EngineOptions& options,
               std::function<void(const absl::Status&)> on_fault,
               const DrafterFactory& make_drafter)
    : executor_(std::move(worker)),
      limits_(LimitsOf(model())),
      on_fault_(std::move(on_fault)),
      budget_(options),
      condition_{{.weights = model().identity}},
      batchers_(model(), options.prefix_caching, make_drafter),
      own_condition_{{.weights = model().identity}},
      thread_([this] { Loop(); }) {}

absl::StatusOr<Ticket> Engine::Submit(GenerateRequest request, Sink& sink) {
  LS_RETURN_IF_ERROR(Validate(request, limits_));
  const int length = static_cast<int>(request.prompt.size());
  SamplingParams& params = request.sampling;
  if (!params.seed) params.seed = FreshSeed();
  if (!params.max_tokens) params.max_tokens = limits_.max_model_len - length;
  const std::vector<int32_t>& eos = model().spec.eos_token_ids;
  const auto stops_and = [&](bool with_eos) {
    std::set<int32_t> tokens(params.stop_token_ids.begin(), params.stop_token_ids.end());
    if (with_eos) tokens.insert(eos.begin(), eos.end());
    return std::vector<int32_t>(tokens.begin(), tokens.end());
  };
  request.banned_before_min_tokens = stops_and(!params.ignore_eos || params.min_tokens_bans_eos);
  params.stop_token_ids = stops_and(!params.ignore_eos);
  LS_RETURN_IF_ERROR(ValidateMinTokens(request, limits_.vocab_size));
  LS_RETURN_IF_ERROR(ValidateUnfinished(request, model().tokenizer.get()));

  const auto shared = std::make_shared<const GenerateRequest>(std::move(request));
  const int given = length + static_cast<int>(shared->output.size());
  return Enqueue({shared->id, &sink, given}, shared->sampling.n, [&](int index) {
    return MakeSampleTask(shared, index, limits_.vocab_size, model().tokenizer.get());
  });
}

absl::StatusOr<Ticket> Engine::Submit(ScoreRequest request, Sink& sink) {
  LS_RETURN_IF_ERROR(Validate(request, limits_));
  const int length = static_cast<int>(request.token_ids.size());
  return Enqueue({"", &sink, length}, length > 1 ? 1 : 0,
                 [&](int) { return MakeScoreTask(std::move(request), limits_.vocab_size); });
}

// Keys from another request would hide how they were computed, and a trace's own may not be finite.
absl::StatusOr<Ticket> Engine::Submit(TraceRequest request, Sink& sink) {
  LS_RETURN_IF_ERROR(Validate(request, limits_));
  const int length = static_cast<int>(request.token_ids.size());
  return Enqueue({.sink = &sink, .prompt_tokens = length, .shares_prefixes = false}, 1,
                 [&](int) { return MakeTraceTask(std::move(request)); });
}

absl::StatusOr<Ticket> Engine::Enqueue(Job job, int tasks,
                                       const std::function<std::unique_ptr<Task>(int)>& make_task) {
  LS_RETURN_IF_ERROR(condition().readiness);
  LS_ASSIGN_OR_RETURN(job.share, budget_.Claim(tasks, job.prompt_tokens));
  for (int index = 0; index < tasks; ++index) job.tasks.push_back(make_task(index));
  const Ticket ticket = ++last_ticket_;
  auto add = [ticket, moved = std::make_shared<Job>(std::move(job))](Batchers& batchers) {
    batchers.Add(ticket, std::move(*moved));
  };
  if (!Post(State::kOpen, std::move(add))) return Stopping();
  return ticket;
}

void Engine::Cancel(Ticket ticket) {
  Post(State::kDraining, [ticket](Batchers& batchers) {
    batchers.Each(&Batcher::Close, ticket, absl::CancelledError("the request was cancelled"));
  });
}

void Engine::Abort(std::string request_id) {
  Post(State::kDraining,
       [id = std::move(request_id)](Batchers& batchers) { batchers.Each(&Batcher::Abort, id); });
}

void Engine::AbortAll() {
  Post(State::kDraining, [](Batchers& batchers) {
    batchers.Each(&Batcher::AbortAll, absl::AbortedError("the request was aborted"));
  });
}

void Engine::Set(Regime regime) {
  Post(State::kDraining, [this, regime = std::move(regime)](Batchers& batchers) {
    batchers.Each(&Batcher::HoldBack, regime.flow != Regime::Flow::kOpen);
    batchers.Each(&Batcher::SetWeights, regime.weights);
    NoteCondition(batchers, regime);
  });
}

void Engine::AbortScheduled() {
  Post(State::kDraining, [this](Batchers& batchers) {
    batchers.Each(&Batcher::AbortScheduled);
    NoteCondition(batchers);
  });
}

absl::Status Engine::Sync() {
  return Await([](Batchers&) {});
}

absl::Status Engine::ForgetCache() {
  return Await([](Batchers& batchers) { batchers.Each(&Batcher::ForgetCache); });
}

absl::Status Engine::Lend(const std::function<absl::Status(Executor&)>& work) {
  LS_RETURN_IF_ERROR(Await([&](Batchers&) { lent_ = true; }));
  const int64_t epoch = executor_.worker().cache_epoch();
  absl::Status status = work(executor_);
  status.Update(Await([&](Batchers& batchers) {
    lent_ = false;
    if (executor_.worker().cache_epoch() != epoch) batchers.Each(&Batcher::Restart);
  }));
  return status;
}

void Engine::AwaitChange(const Condition& seen, std::chrono::milliseconds timeout) const {
  const MutexLock lock(inbox_mutex_);
  condition_changed_.WaitFor(inbox_mutex_, timeout,
                             [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(inbox_mutex_) {
                               return condition_.serial != seen.serial;
                             });
}

void Engine::Drain(std::function<void()> on_idle) {
  Enter(State::kDraining);
  Post(State::kDraining, [this, on_idle = std::move(on_idle)](Batchers&) { on_idle_ = on_idle; });
}

void Engine::Fail(absl::Status fault) {
  Post(State::kDraining, [this, fault = std::move(fault)](Batchers&) { fault_.Update(fault); });
}

void Engine::Stop() {
  Enter(State::kStopping);
  if (thread_.joinable()) thread_.join();
}

EngineStats Engine::stats() const {
  const MutexLock lock(batcher_mutex_);
  EngineStats stats = batchers_.stats();
  stats.refused_requests = budget_.refusals();
  stats.kernels = executor_.worker().backend().device().ProfiledKernels();
  return stats;
}

Engine::Condition Engine::condition() const {
  const MutexLock lock(inbox_mutex_);
  return condition_;
}

bool Engine::Post(State latest, Work work) {
  const MutexLock lock(inbox_mutex_);
  if (state_ > latest) return false;
  inbox_.push_back(std::move(work));
  wake_.NotifyOne();
  return true;
}

absl::Status Engine::Await(const Work& work) {
  const auto task = std::make_shared<std::packaged_task<void(Batchers&)>>(work);
  const std::future<void> done = task->get_future();
  if (!Post(State::kDraining, [task](Batchers& batchers) { (*task)(batchers); })) return Stopping();
  done.wait();
  return absl::OkStatus();
}

void Engine::Enter(State state) {
  const MutexLock lock(inbox_mutex_);
  state_ = std::max(state_, state);
  wake_.NotifyOne();
}

void Engine::Loop() {
  for (bool can_step = false; RunPosted(can_step);) {
    const MutexLock lock(batcher_mutex_);
    if (fault_.ok() && CanStep()) fault_ = RunSteps();
    if (!fault_.ok()) Enter(State::kStopping);
    NoteCondition(batchers_);
    if (batchers_.idle() && on_idle_) std::exchange(on_idle_, nullptr)();
    can_step = CanStep();
  }
  const MutexLock lock(batcher_mutex_);
  Regime stopped = static_cast<const Regime&>(own_condition_);
  stopped.readiness = Stopping();
  NoteCondition(batchers_, std::move(stopped));
  if (fault_.ok()) return batchers_.Each(&Batcher::AbortAll, Stopping());
  batchers_.Each(&Batcher::CloseAll, absl::UnavailableError(fault_.message()));
  on_fault_(fault_);
}

bool Engine::RunPosted(bool can_step) {
  MutexLock inbox_lock(inbox_mutex_);
  wake_.Wait(inbox_mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(inbox_mutex_) {
    return can_step || state_ == State::kStopping || !inbox_.empty();
  });
  const std::vector<Work> posted = std::exchange(inbox_, {});
  const bool stopping = state_ == State::kStopping;
  inbox_lock.Unlock();

  const MutexLock lock(batcher_mutex_);
  for (const Work& work : posted) work(batchers_);
  return !stopping;
}

absl::Status Engine::RunSteps() {
  const bool overlaps = executor_.worker().backend().device().Queues();
  if (const std::vector<Batchers::Steps> drafting = batchers_.Schedule(); !drafting.empty()) {
    batcher_mutex_.Unlock();
    const absl::Status status = RunDrafting(drafting);
    batcher_mutex_.Lock();
    LS_RETURN_IF_ERROR(status);
  }
  Batchers::Steps steps = batchers_.Plan();
  batcher_mutex_.Unlock();
  executor_.Start(steps);
  batcher_mutex_.Lock();
  while (!steps.empty()) {
    Batchers::Steps next;
    if (overlaps && !HasPosted()) next = batchers_.PlanOverlapped();
    batcher_mutex_.Unlock();
    if (!next.empty()) executor_.Start(next);
    const absl::Status status = executor_.Finish(steps);
    batcher_mutex_.Lock();
    LS_RETURN_IF_ERROR(status);
    batchers_.Absorb(steps);
    steps = std::move(next);
  }
  return absl::OkStatus();
}

// Each takes its tokens from the one before on the device, so the host waits only once.
absl::Status Engine::RunDrafting(const std::vector<Batchers::Steps>& drafting) {
  for (const Batchers::Steps& steps : drafting) executor_.Start(steps);
  for (const Batchers::Steps& steps : drafting) LS_RETURN_IF_ERROR(executor_.Finish(steps));
  return absl::OkStatus();
}

bool Engine::HasPosted() const {
  const MutexLock lock(inbox_mutex_);
  return state_ == State::kStopping || !inbox_.empty();
}

bool Engine::CanStep() const {
  return batchers_.has_work() && !lent_ && own_condition_.flow != Regime::Flow::kStop &&
         own_condition_.readiness.ok();
}

void Engine::NoteCondition(const Batchers& batchers, std::optional<Regime> regime) {
  const bool busy = batchers.has_work();
  if (!regime && busy == own_condition_.busy) return;
  if (regime) static_cast<Regime&>(own_condition_) = *std::move(regime);
  own_condition_.busy = busy;
  ++own_condition_.serial;
  const MutexLock lock(inbox_mutex_);
  condition_ = own_condition_;
  condition_changed_.NotifyAll();
}

}  // namespace lockstep
