// Cuts text into the pieces that BPE merges within.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loaders/tokenizer/regex.h"
#include "loaders/tokenizer/spec.h"

namespace lockstep {

// Immutable, and safe to use from any thread.
class PreTokenizer {
 public:
  using PieceSink = std::function<void(std::string_view)>;

  static absl::StatusOr<PreTokenizer> Create(const PreTokenizerSpec& spec);

  // Gives `sink` each piece of valid UTF-8 `text`, in order. No piece is empty.
  absl::Status ForEachPiece(std::string_view text, const PieceSink& sink) const {
    return Cut(0, text, sink);
  }

 private:
  struct Step {
    bool add_prefix_space = false;
    std::unique_ptr<Regex> regex;  // or null, to leave the text whole
    SplitSpec::Keep keep = SplitSpec::Keep::kBoth;
    bool literal = false;
  };

  // Applies the steps from `index` on.
  absl::Status Cut(size_t index, std::string_view text, const PieceSink& sink) const;

  std::vector<Step> steps_;
};

}  // namespace lockstep
