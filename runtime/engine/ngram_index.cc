#include "runtime/engine/ngram_index.h"

#include <algorithm>

#include "base/hash.h"

namespace lockstep {
namespace {

uint32_t HashOfRun(std::span<const int32_t> run) {
  return static_cast<uint32_t>(Checksum(std::as_bytes(run), 0));
}

}  // namespace

NgramIndex::NgramIndex(int shortest, int longest) {
  for (int length = shortest; length < longest; length *= 2) lengths_.push_back(length);
  lengths_.push_back(longest);
  std::ranges::reverse(lengths_);
}

// Boyer and Moore's majority vote, which needs one counter.
void NgramIndex::Vote(std::span<const int32_t> text, bool wins_ties) {
  const int32_t token = text.back();
  const auto before = text.first(text.size() - 1);
  for (const int length : lengths_) {
    if (length > std::ssize(before)) continue;
    Follower& follower =
        followers_.try_emplace(HashOfRun(before.last(length)), Follower{token}).first->second;
    if (follower.token == token) {
      follower.votes = std::min(follower.votes + 1, kMostVotes);
    } else if (follower.votes > (wins_ties ? 1 : 0)) {
      --follower.votes;
    } else {
      follower = {token};
    }
  }
}

std::optional<NgramIndex::Prediction> NgramIndex::Predict(std::span<const int32_t> text) const {
  for (const int length : lengths_) {
    if (length > std::ssize(text)) continue;
    const auto found = followers_.find(HashOfRun(text.last(length)));
    if (found == followers_.end()) continue;
    return Prediction{found->second.token, length, found->second.votes};
  }
  return std::nullopt;
}

}  // namespace lockstep
