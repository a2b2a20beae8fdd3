#include "runtime/engine/batchers.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/hash.h"

namespace lockstep {
namespace {

// Adds the time for which its result lives.
auto Timer(double& seconds) {
  return absl::Cleanup([&seconds, start = std::chrono::steady_clock::now()] {
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
}

}  // namespace

Batchers::Batchers(const ModelInfo& model, bool prefix_caching, const DrafterFactory& make_drafter)
    : routes_(model.spec.routes()),
      counts_(routes_.experts),
      adaptive_(model.speculation.adaptive) {
  for (int i = 0; i < model.layout.dp(); ++i) {
    batchers_.emplace_back(model, prefix_caching, make_drafter(model), stats_);
    stats_.blocks += model.scheduling.blocks;
  }
  stats_.experts.tokens.resize(routes_.layers * routes_.experts);
}

void Batchers::Add(Ticket ticket, Job job) {
  if (batchers_.size() > 1 && !job.tasks.empty()) job.place = Place(job.tasks[0]->tokens);
  Batcher& batcher = batchers_[job.place != nullptr ? *job.place : 0];
  batcher.Add(ticket, std::move(job));
}

// A group's samples stay together, even as separate requests. Another prompt goes where most of it
// is cached, among the batchers that are at most a quarter busier than the idlest.
std::shared_ptr<const int> Batchers::Place(std::span<const int32_t> prompt) {
  const uint64_t hash = Checksum(std::as_bytes(prompt), 0);
  std::weak_ptr<const int>& known = places_[hash];
  if (std::shared_ptr<const int> place = known.lock()) return place;

  const int fewest = std::ranges::min_element(batchers_, {}, &Batcher::sequences)->sequences();
  std::vector<std::pair<int, int>> merits;
  for (const Batcher& batcher : batchers_) {
    const bool has_room = batcher.sequences() <= fewest + fewest / 4;
    merits.emplace_back(has_room ? batcher.CachedTokens(prompt) : -1, -batcher.sequences());
  }
  const auto best = static_cast<int>(std::ranges::max_element(merits) - merits.begin());
  std::shared_ptr<const int> place(new int(best), [this, hash](const int* gone) {
    places_.erase(hash);
    delete gone;
  });
  known = place;
  return place;
}

float Batchers::LeastChance(DraftOffer offer) const {
  if (offer.chances.empty()) return DraftPolicy::kNoDrafts;
  return adaptive_ ? policy_.LeastChance(std::move(offer)) : 0;
}

std::vector<Batchers::Steps> Batchers::Schedule() {
  const auto timer = Timer(stats_.scheduler_seconds);
  oldest_began_ = std::chrono::steady_clock::now();
  DraftOffer offer;
  for (Batcher& batcher : batchers_) offer.Join(batcher.Schedule());
  StepLoad& load = loads_.emplace_back(offer.load);
  const float least_chance = LeastChance(std::move(offer));
  int most = 0;
  for (Batcher& batcher : batchers_) most = std::max(most, batcher.TakeDrafts(least_chance, load));

  std::vector<Steps> drafting;
  for (int depth = 1; depth <= most; ++depth) {
    Steps steps;
    for (Batcher& batcher : batchers_) steps.push_back(batcher.PlanDrafting(depth));
    if (steps[0] != nullptr) drafting.push_back(std::move(steps));
  }
  return drafting;
}

Batchers::Steps Batchers::Plan() {
  const auto timer = Timer(stats_.scheduler_seconds);
  Steps steps;
  for (Batcher& batcher : batchers_) steps.push_back(&batcher.Plan());
  return steps;
}

Batchers::Steps Batchers::PlanOverlapped() {
  const auto timer = Timer(stats_.scheduler_seconds);
  Steps steps;
  DraftOffer offer;
  for (Batcher& batcher : batchers_) offer.Join(batcher.Foresee());
  const StepLoad load = offer.load;
  if (!has_work() || LeastChance(std::move(offer)) != DraftPolicy::kNoDrafts ||
      !std::ranges::all_of(batchers_, &Batcher::ReserveOverlapped)) {
    return steps;
  }
  loads_.push_back(load);
  for (Batcher& batcher : batchers_) steps.push_back(&batcher.PlanOverlapped());
  return steps;
}

void Batchers::Absorb(const Steps& oldest) {
  const auto timer = Timer(stats_.scheduler_seconds);
  Count(oldest);
  Each(&Batcher::Absorb);
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> time = now - std::exchange(oldest_began_, now);
  policy_.Observe(loads_.front(), time.count());
  loads_.pop_front();
}

void Batchers::Count(const Steps& steps) {
  int rows = 0;
  for (const Step* step : steps) rows += step->input.tokens() - step->input.padding;
  stats_.step_tokens.Observe(rows);

  const int top_k = routes_.top_k;
  const std::span<int32_t> counts = counts_;
  for (int layer = 0; layer < routes_.layers; ++layer) {
    for (const Step* step : steps) {
      const int slots = (step->input.tokens() - step->input.padding) * top_k;
      for (const int32_t id :
           std::span(step->result.routes).subspan(layer * step->input.tokens() * top_k, slots)) {
        ++counts[id];
      }
    }
    int64_t* tokens = &stats_.experts.tokens[layer * counts.size()];
    stats_.experts.activations += std::ssize(counts) - std::ranges::count(counts, 0);
    for (int32_t& count : counts) *tokens++ += std::exchange(count, 0);
  }
}

EngineStats Batchers::stats() const {
  EngineStats stats = stats_;
  for (const Batcher& batcher : batchers_) batcher.AddGauges(stats);
  return stats;
}

}  // namespace lockstep
