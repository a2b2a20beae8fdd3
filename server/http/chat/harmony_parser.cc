#include "server/http/chat/harmony_parser.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_split.h"
#include "loaders/json_syntax.h"

namespace lockstep::http::chat {
namespace {

constexpr std::array<std::string_view, 7> kMarkerTexts = {
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>",
    "<|end|>",   "<|return|>",  "<|call|>"};
constexpr std::string_view kFunctions = "functions.", kTo = "to=";

std::vector<std::string> WordsOf(const std::string& text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty());
}

// Empty unless the recipient is one of the request's functions. As in vLLM, the model may leave out
// their namespace.
std::string_view FunctionOf(std::string_view recipient) {
  if (recipient.starts_with(kFunctions)) return recipient.substr(kFunctions.size());
  constexpr std::string_view kBuiltIn[] = {"assistant", "browser", "container", "python"};
  const bool built_in = std::ranges::count(kBuiltIn, recipient.substr(0, recipient.find('.'))) > 0;
  return built_in ? "" : recipient;
}

}  // namespace

std::optional<HarmonySyntax> HarmonySyntax::Of(const Tokenizer& tokenizer) {
  HarmonySyntax syntax{&tokenizer};
  for (size_t i = 0; i < kMarkerTexts.size(); ++i) {
    const auto ids = tokenizer.Encode(kMarkerTexts[i], /*add_special_tokens=*/false);
    if (!ids.ok() || ids->size() != 1) return std::nullopt;
    syntax.ids[i] = ids->front();
  }
  return syntax;
}

HarmonyParser::HarmonyParser(const HarmonySyntax& syntax, std::span<const int32_t> prompt)
    : syntax_(syntax), detokenizer_(*syntax.tokenizer, /*skip_special_tokens=*/false) {
  const auto start = std::find(prompt.rbegin(), prompt.rend(), syntax.IdOf(Marker::kStart));
  if (start == prompt.rend()) return;
  const std::span<const int32_t> tail(start.base(), prompt.end());
  ReplyParts given;
  Push(tail, syntax.tokenizer->Decode(tail, /*skip_special_tokens=*/false), /*last=*/false, given);
  detokenizer_.Flush();
  spelled_ = read_ = 0;
  message_.held.clear();
  has_reasoning_ = has_content_ = message_.has_text = false;
}

void HarmonyParser::Push(std::span<const int32_t> tokens, std::string_view text, bool last,
                         ReplyParts& parts) {
  for (const int32_t token : tokens) {
    spelled_ += detokenizer_.Push(token).size();
    const size_t index = std::ranges::find(syntax_.ids, token) - syntax_.ids.begin();
    if (index == syntax_.ids.size()) continue;
    places_.push_back(
        {static_cast<Marker>(index), spelled_ - kMarkerTexts[index].size(), spelled_});
  }
  const auto take_up_to = [&](size_t offset) {
    const std::string_view taken = text.substr(0, std::max(offset, read_) - read_);
    text.remove_prefix(taken.size());
    read_ += taken.size();
    return taken;
  };
  for (; !places_.empty(); places_.pop_front()) {
    const Place& place = places_.front();
    TakeText(take_up_to(place.begin), parts);
    take_up_to(place.end);
    if (read_ < place.end) break;
    TakeMarker(place.marker, parts);
  }
  TakeText(take_up_to(read_ + text.size()), parts);
  if (last) EndMessage("", parts);
}

void HarmonyParser::TakeText(std::string_view text, ReplyParts& parts) {
  if (message_.state == State::kHeader) {
    AddToHeader(text);
  } else if (message_.state == State::kCall) {
    message_.call.arguments += text;
  } else {
    return Write(text, parts);
  }
  message_.held += text;
}

void HarmonyParser::TakeMarker(Marker marker, ReplyParts& parts) {
  const std::string_view text = kMarkerTexts[static_cast<int>(marker)];
  if (marker == Marker::kEnd || marker == Marker::kReturn || marker == Marker::kCall) {
    return EndMessage(text, parts);
  }
  if (marker == Marker::kStart) EndMessage("", parts);
  if (message_.state != State::kHeader) return TakeText(text, parts);
  message_.held += text;
  if (marker == Marker::kChannel && !message_.channel) message_.channel.emplace();
  AddToHeader(" ");
  if (marker != Marker::kMessage) return;
  message_.state = ReadHeader();
  if (message_.state == State::kAsWritten) Write(message_.held, parts);
}

void HarmonyParser::AddToHeader(std::string_view text) {
  (message_.channel ? *message_.channel : message_.author) += text;
}

// The recipient may follow the role or the channel.
HarmonyParser::State HarmonyParser::ReadHeader() {
  std::vector<std::string> author = WordsOf(message_.author);
  const std::vector<std::string> channel = WordsOf(message_.channel.value_or(""));
  if (!author.empty() && author[0] == "assistant") author.erase(author.begin());
  if (!author.empty() && !author[0].starts_with(kTo)) return State::kAsWritten;
  const auto to = std::ranges::find_if(channel, [](auto& word) { return word.starts_with(kTo); });
  if (!author.empty() || to != channel.end()) {
    message_.call.name = FunctionOf((author.empty() ? *to : author[0]).substr(kTo.size()));
    return syntax_.tool_calls && !message_.call.name.empty() ? State::kCall : State::kAsWritten;
  }
  if (!syntax_.reasoning || channel.empty()) return State::kAsWritten;
  if (channel[0] == "analysis") return State::kReasoning;
  return channel[0] == "final" || channel[0] == "commentary" ? State::kContent : State::kAsWritten;
}

void HarmonyParser::EndMessage(std::string_view marker, ReplyParts& parts) {
  const State state = message_.state;
  if (state == State::kCall && CheckJsonObject(message_.call.arguments).ok()) {
    parts.tool_calls.push_back(std::move(message_.call));
  } else if (state == State::kCall ||
             (state == State::kHeader && !WordsOf(message_.held).empty())) {
    Write(message_.held.append(marker), parts);
  } else if (state == State::kAsWritten) {
    Write(marker, parts);
  }
  message_ = {};
}

// As in vLLM, a newline joins the texts of two messages.
void HarmonyParser::Write(std::string_view text, ReplyParts& parts) {
  if (text.empty()) return;
  const bool reasoning = message_.state == State::kReasoning;
  std::string& to = reasoning ? parts.reasoning : parts.content;
  const bool follows = std::exchange(reasoning ? has_reasoning_ : has_content_, true);
  if (!std::exchange(message_.has_text, true) && follows && syntax_.reasoning) to += '\n';
  to += text;
}

}  // namespace lockstep::http::chat
