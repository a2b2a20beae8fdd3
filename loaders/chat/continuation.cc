#include "loaders/chat/continuation.h"

#include <string_view>
#include <utility>

#include "base/status.h"
#include "loaders/chat/jinja/unicode.h"

namespace lockstep {
namespace {

using nlohmann::ordered_json;

// A template can see it, so it is spelled as transformers spells it.
constexpr std::string_view kContinuationTag = "CONTINUE_FINAL_MESSAGE_TAG ";

// The content, or the text of the last part that has one. Null if there is none.
ordered_json* TextToContinue(ordered_json& content) {
  if (!content.is_array()) return &content;
  for (auto part = content.rbegin(); part != content.rend() && part->is_object(); ++part) {
    if (part->contains("text")) return &(*part)["text"];
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<Continuation> Continuation::Mark(ordered_json messages) {
  ordered_json* text = TextToContinue(messages.back()["content"]);
  if (text == nullptr || !text->is_string()) {
    return Invalid("continue_final_message is set, but the last message has no text to continue");
  }
  Continuation continuation;
  continuation.text_ = text->get<std::string>();
  text->get_ref<std::string&>() += kContinuationTag;
  continuation.messages_ = std::move(messages);
  return continuation;
}

absl::StatusOr<std::string> Continuation::Cut(std::string rendered) const {
  const std::string_view text = jinja::StripTrailingSpace(jinja::StripLeadingSpace(text_));
  const size_t place = rendered.rfind(jinja::StripTrailingSpace(kContinuationTag));
  if (place == std::string::npos || jinja::FindText(rendered, text) == std::string::npos) {
    return Invalid(
        "continue_final_message is set, but the chat template drops or changes the last message");
  }
  // A template that trims the message has trimmed the tag's space instead of the text's.
  const bool trims = !std::string_view(rendered).substr(place).starts_with(kContinuationTag);
  rendered.resize(place);
  if (trims) rendered.resize(jinja::StripTrailingSpace(rendered).size());
  return rendered;
}

}  // namespace lockstep
