// Drafts with the model's multi-token prediction (MTP) head.
//
// Every step ends by running the head over its rows, so the row that gave a sample's last token
// already holds the state for its first draft. Each further draft takes one pass of the head. It
// samples with the random word that the target will use at that position, so two similar
// distributions mostly give the same token.

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "runtime/engine/acceptance_rate.h"
#include "runtime/engine/drafter.h"

namespace lockstep {
namespace {

class MtpDrafter final : public Drafter {
 public:
  explicit MtpDrafter(const ModelInfo& model)
      : rates_(model.speculation.tokens), steps_(model.speculation.tokens) {
    for (Step& step : steps_) step.input.batch.groups.resize(model.cache.groups.size());
  }

  void Remove(const Task& sample) override { rows_.erase(&sample); }

  // Only verified drafts show a rate. One that has fallen too low for any to be verified drifts
  // back to its prior, so that a head which an update has improved is found out.
  void NextStep() override {
    rows_.clear();
    for (AcceptanceRate& rate : rates_) rate.Fade(1 / kRememberedSteps);
  }

  void Observe(const Task& sample, int row, int accepted) override {
    rows_[&sample] = row;
    if (accepted == sample.drafts.size()) return;
    rates_[accepted].Observe(sample.drafts.tokens[accepted] == sample.tokens.back());
  }

  void Propose(const Task& sample, int most, Drafts& drafts) override {
    if (!rows_.contains(&sample)) return;
    for (const AcceptanceRate& rate : std::span(rates_).first(most)) {
      drafts.Append(0, rate.Estimate(kPrior));
    }
  }

  Step* PlanStep(int depth, std::span<const Chunk> chunks, const CacheManager& cache) override {
    StepInput& step = steps_[depth - 1].input;
    step.Clear();
    step.kind = depth == 1 ? StepInput::Kind::kFirstDrafts : StepInput::Kind::kFurtherDrafts;
    step.fed = depth > 1;
    int place = -1;  // of a chunk among the samples of the step before
    for (const Chunk& chunk : chunks) {
      if (chunk.drafts >= depth - 1) ++place;
      if (chunk.drafts < depth) continue;
      Task& sample = TaskOf(chunk);
      if (depth > 1) {
        // The step that verifies the drafts writes these keys again.
        cache.DescribeForMtp(sample, chunk.first + depth - 2, step.batch);
        step.batch.token_ids.push_back(place);
        step.mtp_rows.push_back(steps_[depth - 2].input.sampled.rows[place]);
      }
      const int row = depth == 1 ? rows_.at(&sample) : step.tokens() - 1;
      sample.PlanDraft(chunk.first + depth, row, step.sampled);
    }
    return &steps_[depth - 1];
  }

  void TakeSteps(std::span<const Chunk> chunks) override {
    std::vector<int> taken(steps_.size());
    for (const Chunk& chunk : chunks) {
      for (int i = 0; i < chunk.drafts; ++i) {
        const int32_t token = steps_[i].result.sampled.token_ids[taken[i]++];
        TaskOf(chunk).drafts.tokens[i] = std::max(token, 0);  // The head's logits may be NaN.
      }
    }
  }

 private:
  static constexpr float kPrior = 0.7f;
  static constexpr float kRememberedSteps = 256;

  std::vector<AcceptanceRate> rates_;           // by depth, given that the drafts before were right
  std::vector<Step> steps_;                     // by depth
  absl::flat_hash_map<const Task*, int> rows_;  // of the last step, which gave their last tokens
};

}  // namespace

std::unique_ptr<Drafter> MakeMtpDrafter(const ModelInfo& model) {
  return std::make_unique<MtpDrafter>(model);
}

}  // namespace lockstep
