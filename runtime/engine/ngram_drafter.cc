// Drafts what followed the same tokens before: in the prompt, in the sample, or in another sample
// of that prompt.
//
// Drafts change no token, so the drafter learns how good its predictions are by comparing them with
// every token that is sampled, whether or not a step verified them.

#include <algorithm>
#include <bit>
#include <map>

#include "base/hash.h"
#include "runtime/engine/acceptance_rate.h"
#include "runtime/engine/drafter.h"
#include "runtime/engine/ngram_index.h"

namespace lockstep {
namespace {

class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(const SpeculationOptions& options) : options_(options) {}

  // Frameworks send a group's samples as one request or as many, so a group is known by its prompt.
  // Requests that may not share a prefix do not share this either.
  void Add(const Task& sample) override {
    const uint64_t key = Checksum(std::as_bytes(sample.prompt()), sample.scope);
    const auto group =
        groups_.try_emplace(key, NgramIndex(options_.shortest_ngram, options_.longest_ngram)).first;
    if (group->second.samples++ == 0) group->second.unindexed = sample.prompt().size();
    samples_[&sample] = {.group = group, .unindexed = sample.tokens.size()};
  }

  void Remove(const Task& sample) override {
    const Groups::iterator group = samples_.extract(&sample).mapped().group;
    if (--group->second.samples == 0) groups_.erase(group);
  }

  void NextStep() override { given_tokens_left_ = kGivenTokensPerStep; }

  void Observe(const Task& sample, int /*row*/, int /*accepted*/) override {
    Sample& state = samples_.at(&sample);
    Group& group = state.group->second;
    const std::span<const int32_t> tokens = sample.tokens;
    const auto catch_up = [&](size_t first, size_t& end) {
      for (; end > first && given_tokens_left_ > 0; --end, --given_tokens_left_) {
        group.index.AddEarlier(tokens.first(end));
      }
    };
    catch_up(sample.prompt().size(), state.unindexed);
    catch_up(0, group.unindexed);

    const auto predicted = group.index.Predict(tokens.first(tokens.size() - 1));
    const bool right = predicted && predicted->token == tokens.back();
    if (predicted) RateOf(*predicted, state.streak).Observe(right);
    state.streak = right ? state.streak + 1 : 0;
    group.index.Add(tokens);
  }

  void Propose(const Task& sample, int most, Drafts& drafts) override {
    const Sample& state = samples_.at(&sample);
    const auto end = sample.tokens.end();
    text_.assign(end - std::min<int64_t>(std::ssize(sample.tokens), options_.longest_ngram), end);
    while (drafts.size() < most) {
      const auto predicted = state.group->second.index.Predict(text_);
      if (!predicted) return;
      const int streak = state.streak + drafts.size();
      drafts.Append(predicted->token, RateOf(*predicted, streak).Estimate(PriorOf(*predicted)));
      text_.push_back(predicted->token);
    }
  }

 private:
  // Lengths and streaks are told apart by their numbers of bits, up to this many.
  static constexpr int kBits = 5;
  // Prompts are indexed from their ends, at this rate for all samples together. Each turn of an
  // agent brings a long prompt that needs little prefill, and would otherwise stall the batch.
  static constexpr int kGivenTokensPerStep = 1024;

  struct Group {
    explicit Group(NgramIndex index) : index(std::move(index)) {}

    NgramIndex index;
    int samples = 0;
    size_t unindexed = 0;  // leading tokens of the prompt
  };
  using Groups = std::map<uint64_t, Group>;

  struct Sample {
    Groups::iterator group;
    size_t unindexed = 0;  // the end of what is left of the output that it was continued from
    int streak = 0;        // of last tokens that it predicted
  };

  static float PriorOf(const NgramIndex::Prediction& predicted) {
    return static_cast<float>(predicted.length) / static_cast<float>(predicted.length + 5);
  }

  AcceptanceRate& RateOf(const NgramIndex::Prediction& predicted, int streak) {
    const auto bits = [](unsigned count) { return std::min<int>(std::bit_width(count), kBits); };
    return rates_[bits(predicted.length)][bits(streak)][predicted.votes];
  }

  const SpeculationOptions options_;
  Groups groups_;
  int given_tokens_left_ = 0;  // in this step
  absl::flat_hash_map<const Task*, Sample> samples_;
  AcceptanceRate rates_[kBits + 1][kBits + 1][NgramIndex::kMostVotes + 1];
  std::vector<int32_t> text_;
};

}  // namespace

std::unique_ptr<Drafter> MakeNgramDrafter(const SpeculationOptions& options) {
  return std::make_unique<NgramDrafter>(options);
}

}  // namespace lockstep
