#include "runtime/engine/sample_text.h"

namespace lockstep {

SampleText::SampleText(const Tokenizer& tokenizer, const SamplingParams& params)
    : params_(params),
      shown_{Detokenizer(tokenizer, !params.keep_special_tokens), StopStrings(params.stop)} {
  if (params.stop_sees_special_tokens && !params.keep_special_tokens && !params.stop.empty()) {
    matched_ = {Detokenizer(tokenizer, /*skip_special_tokens=*/false), StopStrings(params.stop)};
  }
}

void SampleText::Push(int32_t token, Delta& delta) {
  bool armed = ++tokens_ > params_.min_tokens || params_.stop_before_min_tokens;
  if (matched_) {
    delta.stop_string = matched_->stop_strings.Push(matched_->detokenizer.Push(token), armed).stop;
    armed = !delta.stop_string.empty();
  }
  std::string piece = shown_.detokenizer.Push(token);
  StopStrings::Release release = shown_.stop_strings.Push(piece, armed);
  if (params_.trim_after_stop) piece.resize(piece.size() - release.bytes_after);
  delta.text = std::move(params_.keep_stop ? piece : release.text);
  if (release.stop.empty()) return;
  if (!matched_) delta.stop_string = std::move(release.stop);
  shown_.detokenizer.Flush();  // What follows the stop string is dropped with it.
}

void SampleText::PushStopToken(int32_t token, Delta& delta) {
  if (params_.keep_stop) delta.text = shown_.detokenizer.Push(token);
}

void SampleText::Finish(Delta& delta) {
  if (!params_.keep_stop) delta.text += shown_.stop_strings.Flush();
  delta.text += shown_.detokenizer.Flush();
}

}  // namespace lockstep
