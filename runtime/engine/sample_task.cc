// One sample of a Generate request: its tokens, and when it ends. The first sample's prefill also
// scores the prompt, so the step that gives its first token completes the prompt's log-probs.

#include <algorithm>
#include <bit>
#include <optional>

#include "base/status.h"
#include "runtime/engine/penalties.h"
#include "runtime/engine/random.h"
#include "runtime/engine/sample_text.h"
#include "runtime/engine/scorer.h"
#include "runtime/engine/task.h"
#include "runtime/spec/temperature.h"

namespace lockstep {
namespace {

class SampleTask final : public Task {
 public:
  SampleTask(std::shared_ptr<const GenerateRequest> request, int index, int vocab_size,
             const Tokenizer* tokenizer)
      : request_(std::move(request)),
        params_(request_->sampling),
        index_(index),
        vocab_size_(vocab_size),
        seed_(SampleSeed(*params_.seed, index)),
        penalties_(*request_) {
    SetTokens(request_->prompt);
    if (tokenizer != nullptr) text_.emplace(*tokenizer, params_);
    if (!request_->output.empty()) Continue();
    if (const std::optional<int> top = request_->prompt_logprobs; top && index == 0) {
      const Scorer::Options options{.top_logprobs = *top, .ranks = true};
      scorer_ = std::make_unique<Scorer>(request_->prompt, options, vocab_size);
      reusable = 0;
    }
  }

  void Plan(const Chunk& chunk, StepInput& step) override {
    if (!cached_tokens_) cached_tokens_ = std::min<int>(reused(), request_->prompt.size() - 1);
    if (scorer_ != nullptr) scorer_->Plan(chunk, step);
    row_ = next_row_ = std::nullopt;
    draft_rows_ = drafts.size();
    if (chunk.end() < std::ssize(tokens)) return;
    const int first = step.tokens() - 1 - drafts.size();
    row_ = AddSample(chunk.end(), first, {}, step);
    for (int i = 1; i <= drafts.size(); ++i) {
      AddSample(chunk.end() + i, first + i, std::span(drafts.tokens).first(i), step);
    }
  }

  int DraftRoom() const override {
    return request_->speculate ? std::max(*params_.max_tokens - generated() - 1, 0) : 0;
  }

  // The earlier drafts are still on the device, so the penalties do not count them.
  void PlanDraft(int position, int row, SampledRows& rows) override {
    AddRow(position, row, {}, rows);
  }

  std::span<const int32_t> prompt() const override { return request_->prompt; }

  bool CanOverlap() const override {
    return row_ && draft_rows_ == 0 && !penalties_.depend_on_tokens() &&
           generated() + 1 < *params_.max_tokens;
  }

  void PlanOverlapped(const StepInput& last, StepInput& step) override {
    step.batch.token_ids.push_back(*row_ + (processed() ? last.sampled.size() : 0));
    next_row_ = AddSample(static_cast<int>(tokens.size()) + 1, step.tokens() - 1, {}, step);
  }

  absl::StatusOr<bool> Absorb(const StepResult& result, const RouteStore& routes,
                              Delta& delta) override {
    const LogProbResults& rows = processed() ? result.processed : result.sampled;
    const int length = static_cast<int>(tokens.size());
    if (row_ && (rows.token_ids[*row_] == kNoToken || IsNan(rows.logprobs[*row_]))) {
      return NoDistribution(length - 1);
    }
    if (scorer_ != nullptr) {
      LS_RETURN_IF_ERROR(scorer_->Absorb(result));
      reusable = scorer_->scored();
    }
    if (!row_) return false;

    Label(delta);
    if (scorer_ != nullptr) delta.scores = std::exchange(scorer_, nullptr)->Take();
    // A request for no tokens drops the one sampled, which has shown that the logits are finite.
    const bool keeps_sample = *params_.max_tokens > 0;
    if (request_->return_routes) {
      const int first = generated() == 0 ? 0 : length - 1;
      routes.Read(*this, first, keeps_sample ? length : length - 1, delta.routes);
    }
    if (!keeps_sample) return Finish(FinishReason::kLength, delta);

    const int32_t token = rows.token_ids[*row_];
    delta.token_ids.push_back(token);
    delta.logprobs.push_back(rows.logprobs[*row_]);
    rows.AppendTop(*row_, request_->top_logprobs, delta.top_token_ids, delta.top_logprobs);
    if (returns_kept()) AppendKept(result, delta);
    // Until now the prompt was the request's, so that a waiting group holds one copy of it.
    if (generated() == 0) own_tokens_ = request_->prompt;
    own_tokens_.push_back(token);
    SetTokens(own_tokens_);
    if (draft_rows_ > 0) {
      --draft_rows_;
      ++*row_;
    } else {
      row_ = std::exchange(next_row_, std::nullopt);
    }
    return Ends(token, delta);
  }

  void Restart() override {
    if (scorer_ == nullptr) return;
    scorer_->Restart();
    reusable = 0;
  }

  bool Abort(Delta& delta) override {
    Label(delta);
    return Finish(FinishReason::kAbort, delta);
  }

 private:
  bool processed() const { return request_->logprobs_mode == LogProbsMode::kProcessed; }
  bool returns_kept() const { return processed() && request_->return_kept; }
  int generated() const { return static_cast<int>(tokens.size() - request_->prompt.size()); }
  bool IsStopToken(int32_t token) const {
    return std::ranges::binary_search(params_.stop_token_ids, token);
  }

  void SetTokens(std::span<const int32_t> all) {
    tokens = all;
    reusable = static_cast<int>(all.size()) - 1;
  }

  // Takes up a sample as it was after those tokens, with the text that it was holding back.
  void Continue() {
    own_tokens_ = request_->prompt;
    for (const int32_t token : request_->output) {
      own_tokens_.push_back(token);
      Delta released;
      if (text_) text_->Push(token, released);
    }
    SetTokens(own_tokens_);
    delivered = generated();
  }

  // Asks for the token at `position` from that row of the step, and returns its place among the
  // sampled rows. `drafted` comes between the sample's tokens and it.
  int AddSample(int position, int row, std::span<const int32_t> drafted, StepInput& step) {
    SampledRows& rows = processed() ? step.processed : step.sampled;
    rows.top = std::max(rows.top, request_->top_logprobs);
    step.return_kept |= returns_kept();
    AddRow(position, row, drafted, rows);
    return rows.size() - 1;
  }

  void AddRow(int position, int row, std::span<const int32_t> drafted, SampledRows& rows) {
    const bool raw = request_->logprobs_mode == LogProbsMode::kRaw;
    penalties_.Append(tokens, drafted, position, rows.size(), rows.penalties);
    rows.rows.push_back(row);
    rows.temperatures.push_back(raw ? 1 : LogProbTemperature(params_.temperature));
    rows.sampling.push_back({IsGreedy(params_.temperature) ? 0 : params_.temperature, params_.top_k,
                             params_.top_p, params_.min_p, RandomWord(seed_, position)});
  }

  void AppendKept(const StepResult& result, Delta& delta) const {
    const int words = KeptWords(vocab_size_);
    for (int word = 0; word < words; ++word) {
      for (uint32_t bits = result.kept[*row_ * words + word]; bits != 0; bits &= bits - 1) {
        delta.kept_token_ids.push_back(32 * word + std::countr_zero(bits));
      }
    }
    delta.kept_counts.push_back(static_cast<int32_t>(delta.kept_token_ids.size()));
  }

  bool Ends(int32_t token, Delta& delta) {
    if (IsStopToken(token)) {
      if (text_) text_->PushStopToken(token, delta);
      return Finish(FinishReason::kStop, delta);
    }
    if (text_) text_->Push(token, delta);
    if (!delta.stop_string.empty()) return Finish(FinishReason::kStop, delta);
    return generated() == *params_.max_tokens && Finish(FinishReason::kLength, delta);
  }

  void Label(Delta& delta) const {
    delta.index = index_;
    delta.seed = seed_;
    delta.cached_tokens = cached_tokens_.value_or(0);
  }

  // Always true.
  bool Finish(FinishReason reason, Delta& delta) {
    if (text_) text_->Finish(delta);
    delta.finish_reason = reason;
    return true;
  }

  const std::shared_ptr<const GenerateRequest> request_;
  const SamplingParams& params_;
  const int index_;
  const int vocab_size_;
  const uint64_t seed_;
  Penalties penalties_;
  std::vector<int32_t> own_tokens_;
  std::optional<int> cached_tokens_;
  std::optional<SampleText> text_;
  std::unique_ptr<Scorer> scorer_;  // until the prompt's log-probs are delivered
  std::optional<int> row_;          // among the step's sampled rows, if it samples in this step
  std::optional<int> next_row_;     // the same for an overlapped step
  int draft_rows_ = 0;              // that follow `row_`
};

}  // namespace

std::unique_ptr<Task> MakeSampleTask(std::shared_ptr<const GenerateRequest> request, int index,
                                     int vocab_size, const Tokenizer* tokenizer) {
  return std::make_unique<SampleTask>(std::move(request), index, vocab_size, tokenizer);
}

}  // namespace lockstep
