#pragma once

#include <optional>

#include "loaders/tokenizer/detokenizer.h"
#include "runtime/engine/request.h"
#include "runtime/engine/stop_strings.h"

namespace lockstep {

// The text of one sample, and the stop string that ends it.
class SampleText {
 public:
  // The references must outlive it.
  SampleText(const Tokenizer& tokenizer, const SamplingParams& params);

  // Gives `delta` the text that the token releases, and the stop string if the token completes one
  // that min_tokens lets count. That ends the text.
  void Push(int32_t token, Delta& delta);
  // For a token that ends the sample by its id.
  void PushStopToken(int32_t token, Delta& delta);
  // Releases what was held back.
  void Finish(Delta& delta);

 private:
  struct View {
    Detokenizer detokenizer;
    StopStrings stop_strings;
  };

  const SamplingParams& params_;
  View shown_;
  std::optional<View> matched_;  // with special tokens, if they count and are not shown
  int tokens_ = 0;
};

}  // namespace lockstep
