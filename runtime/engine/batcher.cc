#include "runtime/engine/batcher.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr PrefixId kSharedScope = 0;

double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

Batcher::Batcher(const ModelInfo& model, bool prefix_caching, EngineStats& stats)
    : prefix_caching_(prefix_caching),
      scheduler_(model.cache, model.scheduling),
      routes_(model.spec.routes(), model.scheduling),
      weights_(model.identity),
      stats_(stats) {
  for (Planned* planned : {oldest_.get(), overlapped_.get()}) {
    planned->step.input.batch.groups.resize(model.cache.groups.size());
  }
}

void Batcher::Add(Ticket ticket, Job job) {
  Job& added = jobs_[ticket] = std::move(job);
  if (!added.id.empty()) named_.emplace(added.id, ticket);
  // Without prefix caching, a request's samples still share with one another.
  const PrefixId scope = prefix_caching_ && added.shares_prefixes ? kSharedScope : ++last_scope_;
  for (const std::unique_ptr<Task>& task : added.tasks) {
    task->ticket = ticket;
    task->slot = added.unfinished++;
    task->scope = scope;
  }
  held_back_ += added.unfinished;
  if (!holding_back_) Schedule(added);
  if (added.unfinished == 0) Close(ticket, absl::OkStatus());
}

void Batcher::Schedule(Job& job) {
  if (std::exchange(job.scheduled, true)) return;
  held_back_ -= job.unfinished;
  for (const std::unique_ptr<Task>& task : job.tasks) scheduler_.Add(*task);
}

void Batcher::HoldBack(bool hold) {
  holding_back_ = hold;
  if (hold) return;
  for (auto& [ticket, job] : jobs_) Schedule(job);
}

void Batcher::Restart() {
  scheduler_.ForgetEverything();
  for (auto& [ticket, job] : jobs_) {
    for (const std::unique_ptr<Task>& task : job.tasks) {
      if (task != nullptr) task->Restart();
    }
  }
}

int Batcher::CachedTokens(std::span<const int32_t> prompt) const {
  return scheduler_.cache().CachedTokens(kSharedScope, prompt);
}

Step& Batcher::Plan() {
  now_ = Clock::now();
  auto& [step, tasks] = *oldest_;
  StepInput& input = step.input;
  input.Clear();
  tasks.clear();
  for (const Chunk& chunk : scheduler_.Plan()) {
    auto& task = static_cast<Task&>(*chunk.sequence);
    if (!task.started) Begin(task);
    scheduler_.cache().Describe(task, chunk.first, chunk.end(), input.batch);
    std::ranges::copy(task.tokens.subspan(chunk.first, chunk.count),
                      std::back_inserter(input.batch.token_ids));
    task.Plan(chunk, input);
    tasks.emplace_back(task.ticket, task.slot);
  }
  scheduler_.cache().DescribeCopies(input.batch);
  return step;
}

bool Batcher::ReserveOverlapped() {
  const auto& tasks = oldest_->tasks;
  const auto can = [&](const auto& task) { return Find(task)->CanOverlap(); };
  return std::ssize(tasks) == scheduler_.running() && std::ranges::all_of(tasks, can) &&
         scheduler_.ReserveOverlapped();
}

Step& Batcher::PlanOverlapped() {
  const auto& [last, tasks] = *oldest_;
  Step& step = overlapped_->step;
  step.input.Clear();
  step.input.overlapped = true;
  overlapped_->tasks = tasks;
  for (const auto& name : tasks) {
    Task& task = *Find(name);
    const auto position = static_cast<int>(task.tokens.size());
    scheduler_.cache().Describe(task, position, position + 1, step.input.batch);
    task.PlanOverlapped(last.input, step.input);
  }
  return step;
}

Task* Batcher::Find(std::pair<Ticket, int> task) const {
  const auto job = jobs_.find(task.first);
  return job != jobs_.end() ? job->second.tasks[task.second].get() : nullptr;
}

void Batcher::Begin(Task& task) {
  task.started = true;
  const Job& job = jobs_.at(task.ticket);
  stats_.prompt_tokens += job.prompt_tokens;
  stats_.cached_tokens += task.reused();
  stats_.queue_time.Observe(Seconds(now_ - job.arrival));
}

void Batcher::Absorb() {
  now_ = Clock::now();
  scheduler_.Finish();
  const Step& step = oldest_->step;
  routes_.Record(step);
  bool finite = true;
  for (const auto& [ticket, slot] : oldest_->tasks) {
    const auto job = jobs_.find(ticket);
    if (job != jobs_.end()) finite &= AbsorbTask(job->second, *job->second.tasks[slot]);
  }
  // A value that is not finite reaches the earlier tokens of its chunk, whose blocks are cached.
  if (!finite) scheduler_.ForgetCache();

  oldest_->tasks.clear();
  std::swap(oldest_, overlapped_);
  std::erase_if(oldest_->tasks, [&](const auto& name) {
    const Task* task = Find(name);
    return task == nullptr || !task->has_blocks();  // It has ended, or starts again.
  });
  for (const auto& name : oldest_->tasks) scheduler_.Advance(*Find(name));
}

bool Batcher::AbsorbTask(Job& job, Task& task) {
  const Ticket ticket = task.ticket;
  Delta& delta = delta_;
  delta.Clear();
  const absl::StatusOr<bool> done = task.Absorb(oldest_->step.result, routes_, delta);
  if (!done.ok() && task.scope == kSharedScope && task.reused() > 0) {
    // The fault may be another request's. This one starts again, on blocks of its own.
    scheduler_.Remove(task);
    task.scope = ++last_scope_;
    scheduler_.Add(task);
    return false;
  }
  absl::Status status = done.status();
  if (status.ok() && (*done || !delta.token_ids.empty())) {
    if (task.weights != weights_) {
      if (task.weights == nullptr || *task.weights != *weights_) delta.weights = weights_.get();
      task.weights = weights_;
    }
    status = Deliver(job, task, delta);
  }
  if (status.ok() && *done) Retire(job, task.slot);
  if (!status.ok() || job.unfinished == 0) Close(ticket, status);
  return done.ok();
}

absl::Status Batcher::Deliver(const Job& job, Task& task, Delta& delta) {
  if (!delta.token_ids.empty()) {
    delta.earlier_tokens = task.delivered++;
    ++stats_.generated_tokens;
    (task.last_token ? stats_.between_tokens : stats_.first_token)
        .Observe(Seconds(now_ - task.last_token.value_or(job.arrival)));
    task.last_token = now_;
  }
  if (delta.finish_reason != FinishReason::kNone) {
    ++stats_.finished[static_cast<int>(delta.finish_reason)];
    stats_.whole_sample.Observe(Seconds(now_ - job.arrival));
  }
  return job.sink->Deliver(delta);
}

void Batcher::Abort(const std::string& request_id) {
  for (auto next = named_.lower_bound({request_id, 0});
       next != named_.end() && next->first == request_id;) {
    AbortJob(next++->second, absl::AbortedError("the request was aborted"));
  }
}

void Batcher::AbortAll(const absl::Status& status) {
  while (!jobs_.empty()) AbortJob(jobs_.begin()->first, status);
}

void Batcher::AbortScheduled() {
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto job = next++;
    if (job->second.scheduled) {
      AbortJob(job->first, absl::AbortedError("Pause aborted the request"));
    }
  }
}

void Batcher::AbortJob(Ticket ticket, const absl::Status& unfinishable) {
  now_ = Clock::now();
  const Job& job = jobs_.at(ticket);
  absl::Status status;
  for (const std::unique_ptr<Task>& task : job.tasks) {
    if (task == nullptr) continue;
    Delta delta;
    status.Update(task->Abort(delta) ? Deliver(job, *task, delta) : unfinishable);
  }
  Close(ticket, status);
}

void Batcher::CloseAll(const absl::Status& status) {
  while (!jobs_.empty()) Close(jobs_.begin()->first, status);
}

void Batcher::Retire(Job& job, int slot) {
  const std::unique_ptr<Task> retired = std::move(job.tasks[slot]);
  if (retired == nullptr) return;
  if (job.scheduled) {
    scheduler_.Remove(*retired);
  } else {
    --held_back_;
  }
  --job.unfinished;
}

void Batcher::Close(Ticket ticket, absl::Status status) {
  auto node = jobs_.extract(ticket);
  if (node.empty()) return;
  Job& job = node.mapped();
  named_.erase({job.id, ticket});
  for (int slot = 0; slot < std::ssize(job.tasks); ++slot) Retire(job, slot);
  job.share.reset();  // First, so that the client's next request finds the room.
  if (!status.ok()) ++stats_.failed_requests;
  job.sink->Close(std::move(status));
}

void Batcher::AddGauges(EngineStats& stats) const {
  stats.running += scheduler_.running();
  stats.waiting += scheduler_.waiting() + held_back_;
  const CacheUsage usage = scheduler_.cache().usage();
  stats.held_blocks += usage.held_blocks;
  stats.cached_blocks += usage.cached_blocks;
  stats.held_bytes += usage.held_bytes;
  stats.evictions += usage.evictions;
  stats.window_evictions += usage.window_evictions;
  stats.state_evictions += usage.state_evictions;
  stats.recomputed_tokens += usage.recomputed_tokens;
  stats.preemptions += scheduler_.preemptions();
}

}  // namespace lockstep
