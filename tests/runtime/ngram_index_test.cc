#include "runtime/engine/ngram_index.h"

#include <gtest/gtest.h>

#include <numeric>
#include <tuple>

#include "runtime/engine/drafter.h"

namespace lockstep {
namespace {

void AddText(NgramIndex& index, const std::vector<int32_t>& text) {
  for (size_t end = 1; end <= text.size(); ++end) index.Add(std::span(text).first(end));
}

// The token, the length and the votes, or -1 for all three.
std::tuple<int, int, int> Predicted(const NgramIndex& index, const std::vector<int32_t>& text) {
  const auto [token, length, votes] =
      index.Predict(text).value_or(NgramIndex::Prediction{-1, -1, -1});
  return {token, length, votes};
}

TEST(NgramIndex, TheLongestRunThatHasBeenSeenDecides) {
  NgramIndex index(1, 5);
  AddText(index, {1, 2, 3, 4, 5, 6});
  AddText(index, {9, 5, 7});
  EXPECT_EQ(Predicted(index, {0, 1, 2, 3, 4, 5}), std::tuple(6, 5, 1));
  EXPECT_EQ(Predicted(index, {0, 2, 3, 4, 5}), std::tuple(6, 4, 1));
  EXPECT_EQ(Predicted(index, {3, 4, 5}), std::tuple(6, 2, 1));
  EXPECT_EQ(Predicted(index, {0, 5}), std::tuple(7, 1, 0));
  EXPECT_EQ(Predicted(index, {5, 6}), std::tuple(-1, -1, -1));
}

TEST(NgramIndex, ARunShorterThanTheShortestPredictsNothing) {
  NgramIndex index(3, 3);
  AddText(index, {1, 2, 3, 4});
  EXPECT_EQ(Predicted(index, {1, 2, 3}), std::tuple(4, 3, 1));
  EXPECT_EQ(Predicted(index, {0, 2, 3}), std::tuple(-1, -1, -1));
}

TEST(NgramIndex, AUsualFollowerOutlivesAnExceptionButNotAChange) {
  NgramIndex index(1, 1);
  for (int i = 0; i < 100; ++i) AddText(index, {1, 2});
  AddText(index, {1, 3});
  EXPECT_EQ(Predicted(index, {1}), std::tuple(2, 1, 2));
  AddText(index, {1, 3});
  AddText(index, {1, 3});
  EXPECT_EQ(Predicted(index, {1}), std::tuple(3, 1, 0));
}

TEST(NgramIndex, OfTwoFollowersTheLaterWinsInWhicheverOrderTheyAreAdded) {
  const std::vector<int32_t> earlier = {1, 2}, later = {1, 3};
  NgramIndex forward(1, 1), backward(1, 1);
  forward.Add(earlier);
  forward.Add(later);
  backward.Add(later);
  backward.AddEarlier(earlier);
  EXPECT_EQ(Predicted(forward, {1}), std::tuple(3, 1, 0));
  EXPECT_EQ(Predicted(backward, {1}), std::tuple(3, 1, 0));
}

// A sample whose tokens the test gives.
struct GivenSample final : Task {
  explicit GivenSample(std::vector<int32_t> prompt) : own(std::move(prompt)) { tokens = own; }
  void Plan(const Chunk& /*chunk*/, StepInput& /*step*/) override {}
  absl::StatusOr<bool> Absorb(const StepResult& /*result*/, const RouteStore& /*routes*/,
                              Delta& /*delta*/) override {
    return false;
  }
  bool Abort(Delta& /*delta*/) override { return false; }
  std::span<const int32_t> prompt() const override { return tokens.first(prompt_tokens); }

  std::vector<int32_t> own;
  const size_t prompt_tokens = own.size();
};

TEST(NgramDrafter, IndexesALongPromptFromItsEndOverSeveralSteps) {
  std::vector<int32_t> prompt(5000);
  std::iota(prompt.begin(), prompt.end(), 0);
  GivenSample sample(prompt);
  const std::unique_ptr<Drafter> drafter = MakeNgramDrafter({});
  drafter->Add(sample);
  const auto drafts_after = [&](int32_t token) {
    sample.own.push_back(token);
    sample.tokens = sample.own;
    drafter->NextStep();
    drafter->Observe(sample, 0, 0);
    Drafts drafts;
    drafter->Propose(sample, 2, drafts);
    return drafts.tokens;
  };
  EXPECT_EQ(drafts_after(4500), (std::vector{4501, 4502}));
  for (const int32_t token : {10, 20, 30}) EXPECT_TRUE(drafts_after(token).empty());
  EXPECT_EQ(drafts_after(0), (std::vector{1, 2}));
}

}  // namespace
}  // namespace lockstep
