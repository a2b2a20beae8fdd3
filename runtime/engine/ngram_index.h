// Which token has followed each short run of tokens, in any of several texts. Adding a token and
// predicting one each take a few hash table operations, however much text there is.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace lockstep {

class NgramIndex {
 public:
  static constexpr int kMostVotes = 3;

  struct Prediction {
    int32_t token = 0;
    int length = 0;  // of the run that matched
    // From 1 to kMostVotes: how much more often than others the token has followed the run. It is 0
    // for a tie.
    int votes = 0;
  };

  // It keeps runs of the shortest length, of twice that and so on, and of the longest.
  NgramIndex(int shortest, int longest);

  // Notes that the last token followed those before it. Where two followers of a run tie, the later
  // one wins, so the second is for text that came before all that has been added.
  void Add(std::span<const int32_t> text) { Vote(text, /*wins_ties=*/true); }
  void AddEarlier(std::span<const int32_t> text) { Vote(text, /*wins_ties=*/false); }
  // By the longest run at the end of the text that has been seen. Runs are known by a hash, so the
  // answer may, rarely, belong to another.
  std::optional<Prediction> Predict(std::span<const int32_t> text) const;

 private:
  struct Follower {
    int32_t token = 0;
    int32_t votes = 0;
  };

  void Vote(std::span<const int32_t> text, bool wins_ties);

  std::vector<int> lengths_;  // in descending order
  absl::flat_hash_map<uint32_t, Follower> followers_;
};

}  // namespace lockstep
