#include "runtime/engine/batcher.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr PrefixId kSharedScope = 0;

double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

Batcher::Batcher(const ModelInfo& model, bool prefix_caching, std::unique_ptr<Drafter> drafter,
                 EngineStats& stats)
    : prefix_caching_(prefix_caching),
      max_drafts_(model.scheduling.max_drafts),
      has_mtp_(model.spec.mtp.has_value()),
      drafter_(std::move(drafter)),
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
    task->speculates = drafter_ != nullptr && task->DraftRoom() > 0;
    if (task->speculates) drafter_->Add(*task);
  }
  held_back_ += added.unfinished;
  if (!holding_back_) Enter(added);
  if (added.unfinished == 0) Close(ticket, absl::OkStatus());
}

void Batcher::Enter(Job& job) {
  if (std::exchange(job.scheduled, true)) return;
  held_back_ -= job.unfinished;
  for (const std::unique_ptr<Task>& task : job.tasks) scheduler_.Add(*task);
}

void Batcher::HoldBack(bool hold) {
  holding_back_ = hold;
  if (hold) return;
  for (auto& [ticket, job] : jobs_) Enter(job);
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

DraftOffer Batcher::Schedule() {
  now_ = Clock::now();
  DraftOffer offer;
  int tokens = 0;
  for (const Chunk& chunk : scheduler_.Plan()) {
    Task& task = TaskOf(chunk);
    if (!task.started) Begin(task);
    tokens += chunk.count;
    task.drafts.Truncate(0);
    if (chunk.count == 1 && chunk.end() == std::ssize(task.tokens)) {
      Offer(task, task.drafts, offer);
    } else {
      offer.load.prefills = true;
    }
  }
  draft_room_ = scheduler_.DraftRoom(tokens);
  offer.Limit(draft_room_);
  return offer;
}

void Batcher::Offer(const Task& task, Drafts& drafts, DraftOffer& offer) {
  const auto length = static_cast<int>(task.tokens.size());
  ++offer.load.sequences;
  offer.load.keys += length;
  // One that has only just been admitted has left nothing in the last step to draft from.
  if (!task.speculates || length == task.reused() + 1) return;
  drafter_->Propose(task, std::min(task.DraftRoom(), max_drafts_), drafts);
  offer.chances.insert(offer.chances.end(), drafts.chances.begin(), drafts.chances.end());
}

// Depth by depth, so that scarce room goes to the likelier drafts, and to all samples alike.
int Batcher::TakeDrafts(float least_chance, StepLoad& load) {
  const std::vector<Chunk>& chunks = scheduler_.chunks();
  std::vector<int> counts(chunks.size());
  for (int depth = 0; depth < max_drafts_; ++depth) {
    for (size_t i = 0; i < chunks.size() && draft_room_ > 0; ++i) {
      const Drafts& drafts = TaskOf(chunks[i]).drafts;
      if (depth >= drafts.size() || drafts.chances[depth] < least_chance) continue;
      ++counts[i];
      --draft_room_;
    }
  }
  int most = 0;
  for (int i = 0; i < std::ssize(chunks); ++i) {
    if (counts[i] > 0) scheduler_.AddDrafts(i, counts[i]);
    TaskOf(chunks[i]).drafts.Truncate(chunks[i].drafts);
    load.drafts += chunks[i].drafts;
    most = std::max(most, chunks[i].drafts);
  }
  return most;
}

Step* Batcher::PlanDrafting(int depth) {
  return drafter_->PlanStep(depth, scheduler_.chunks(), scheduler_.cache());
}

Step& Batcher::Plan() {
  auto& [step, tasks] = *oldest_;
  StepInput& input = step.input;
  input.Clear();
  tasks.clear();
  if (drafter_ != nullptr) drafter_->TakeSteps(scheduler_.chunks());
  for (const Chunk& chunk : scheduler_.chunks()) {
    Task& task = TaskOf(chunk);
    scheduler_.cache().Describe(task, chunk.first, chunk.end() + chunk.drafts, input.batch);
    std::vector<int32_t>& token_ids = input.batch.token_ids;
    if (has_mtp_) {
      const auto next = task.tokens.subspan(chunk.first + 1);
      input.next_token_ids.resize(token_ids.size());
      std::copy_n(next.begin(), std::min<size_t>(next.size(), chunk.count),
                  std::back_inserter(input.next_token_ids));
    }
    std::ranges::copy(task.tokens.subspan(chunk.first, chunk.count), std::back_inserter(token_ids));
    std::ranges::copy(task.drafts.tokens, std::back_inserter(token_ids));
    task.Plan(chunk, input);
    tasks.push_back({task.ticket, task.slot, input.tokens() - 1 - chunk.drafts});
  }
  scheduler_.cache().DescribeCopies(input.batch);
  return step;
}

// The drafts are for the token that the running step samples, so they only indicate the next ones.
DraftOffer Batcher::Foresee() {
  DraftOffer offer;
  Drafts drafts;
  for (const Member& member : oldest_->tasks) {
    drafts.Truncate(0);
    Offer(*Find(member), drafts, offer);
  }
  offer.Limit(scheduler_.DraftRoom(offer.load.sequences));
  return offer;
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
  step.input.fed = true;
  overlapped_->tasks = tasks;
  for (Member& member : overlapped_->tasks) {
    Task& task = *Find(member);
    member.row = step.input.tokens();
    const auto position = static_cast<int>(task.tokens.size());
    scheduler_.cache().Describe(task, position, position + 1, step.input.batch);
    task.PlanOverlapped(last.input, step.input);
  }
  return step;
}

Task* Batcher::Find(const Member& member) const {
  const auto job = jobs_.find(member.ticket);
  return job != jobs_.end() ? job->second.tasks[member.slot].get() : nullptr;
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
  if (drafter_ != nullptr) drafter_->NextStep();
  for (const Member& member : oldest_->tasks) {
    if (Find(member) != nullptr) finite &= AbsorbTask(member);
  }
  // A value that is not finite reaches the earlier tokens of its chunk, whose blocks are cached.
  if (!finite) scheduler_.ForgetCache();

  oldest_->tasks.clear();
  std::swap(oldest_, overlapped_);
  std::erase_if(oldest_->tasks, [&](const Member& member) {
    const Task* task = Find(member);
    return task == nullptr || !task->has_blocks();  // It has ended, or starts again.
  });
  for (const Member& member : oldest_->tasks) scheduler_.Advance(*Find(member));
}

bool Batcher::AbsorbTask(const Member& member) {
  Job& job = jobs_.at(member.ticket);
  Task& task = *job.tasks[member.slot];
  const Drafts& drafts = task.drafts;
  for (int accepted = 0;; ++accepted) {
    Delta& delta = delta_;
    delta.Clear();
    const absl::StatusOr<bool> done = task.Absorb(oldest_->step.result, routes_, delta);
    if (!done.ok()) {
      if (!Retry(task)) Close(member.ticket, done.status());
      return false;
    }
    if (!*done && delta.token_ids.empty()) return true;

    delta.draft_tokens = accepted == 0 ? drafts.size() : 0;
    delta.draft_accepted =
        accepted < drafts.size() && drafts.tokens[accepted] == task.tokens.back();
    if (task.speculates) drafter_->Observe(task, member.row + accepted, accepted);
    if (task.weights != weights_) {
      if (task.weights == nullptr || *task.weights != *weights_) delta.weights = weights_.get();
      task.weights = weights_;
    }
    const absl::Status status = Deliver(job, task, delta);
    if (!status.ok() || *done) {
      Retire(job, member.slot);
      if (!status.ok() || job.unfinished == 0) Close(member.ticket, status);
      return true;
    }
    if (!delta.draft_accepted) break;
    scheduler_.AcceptDraft(task);
  }
  if (drafts.size() > 0) scheduler_.DropDrafts(task);
  return true;
}

// The fault may be another request's, or that of a draft which the sample would never have had.
bool Batcher::Retry(Task& task) {
  if (!task.speculates && (task.scope != kSharedScope || task.reused() == 0)) return false;
  StopSpeculating(task);
  scheduler_.Remove(task);
  task.scope = ++last_scope_;
  scheduler_.Add(task);
  return true;
}

void Batcher::StopSpeculating(Task& task) {
  if (std::exchange(task.speculates, false)) drafter_->Remove(task);
}

absl::Status Batcher::Deliver(const Job& job, Task& task, Delta& delta) {
  if (!delta.token_ids.empty()) {
    delta.earlier_tokens = task.delivered++;
    ++stats_.generated_tokens;
    stats_.drafts += delta.draft_tokens > 0 ? 1 : 0;
    stats_.draft_tokens += delta.draft_tokens;
    stats_.accepted_tokens += delta.draft_accepted ? 1 : 0;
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
  StopSpeculating(*retired);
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
