#include "runtime/engine/ngram_index.h"

#include <gtest/gtest.h>

#include <tuple>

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

}  // namespace
}  // namespace lockstep
