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
    ++group->second.samples;
    samples_[&sample] = {.group = group};
  }

  void Remove(const Task& sample) override {
    const Groups::iterator group = samples_.extract(&sample).mapped().group;
    if (--group->second.samples == 0) groups_.erase(group);
  }

  void Observe(const Task& sample, int /*row*/, int /*accepted*/) override {
    Sample& state = samples_.at(&sample);
    Group& group = state.group->second;
    const std::span<const int32_t> tokens = sample.tokens;
    if (state.indexed == 0 && std::exchange(group.has_prompt, true)) {
      state.indexed = sample.prompt().size();
    }
    while (state.indexed + 1 < tokens.size()) group.index.Add(tokens.first(++state.indexed));

    const auto predicted = group.index.Predict(tokens.first(state.indexed));
    const bool right = predicted && predicted->token == tokens.back();
    if (predicted) RateOf(*predicted, state.streak).Observe(right);
    state.streak = right ? state.streak + 1 : 0;
    group.index.Add(tokens.first(++state.indexed));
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

  struct Group {
    explicit Group(NgramIndex index) : index(std::move(index)) {}

    NgramIndex index;
    int samples = 0;
    bool has_prompt = false;  // It is indexed at a first token, so a group that waits is small.
  };
  using Groups = std::map<uint64_t, Group>;

  struct Sample {
    Groups::iterator group;
    size_t indexed = 0;  // leading tokens
    int streak = 0;      // of last tokens that it predicted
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
  absl::flat_hash_map<const Task*, Sample> samples_;
  AcceptanceRate rates_[kBits + 1][kBits + 1][NgramIndex::kMostVotes + 1];
  std::vector<int32_t> text_;
};

}  // namespace

std::unique_ptr<Drafter> MakeNgramDrafter(const SpeculationOptions& options) {
  return std::make_unique<NgramDrafter>(options);
}

}  // namespace lockstep
