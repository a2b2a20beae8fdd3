// Splits a reply in gpt-oss's harmony format into reasoning, content and tool calls. A reply is a
// series of messages, each of the form
//
//   <|start|>assistant<|channel|>CHANNEL to=RECIPIENT <|constrain|>TYPE<|message|>TEXT<|end|>
//
// Markers are known by their ids, so text that only spells one stays text. Whatever cannot be read
// stays in the content as it was written, and where the reply is cut changes nothing.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "loaders/tokenizer/detokenizer.h"
#include "loaders/tokenizer/tokenizer.h"
#include "server/http/chat/reply_parser.h"

namespace lockstep::http::chat {

enum class Marker : uint8_t { kStart, kChannel, kConstrain, kMessage, kEnd, kReturn, kCall };

struct HarmonySyntax {
  // Nothing unless each marker is one token. `tokenizer` must outlive the result.
  static std::optional<HarmonySyntax> Of(const Tokenizer& tokenizer);

  int32_t IdOf(Marker marker) const { return ids[static_cast<int>(marker)]; }

  const Tokenizer* tokenizer = nullptr;
  std::array<int32_t, 7> ids = {};
  bool reasoning = true;   // Otherwise the analysis stays in the content.
  bool tool_calls = true;  // The same for calls.
};

class HarmonyParser {
 public:
  // The reply goes on from wherever the prompt's last message has got to.
  HarmonyParser(const HarmonySyntax& syntax, std::span<const int32_t> prompt);

  // As ReplyParser::Push. `text` is the sample's, with its special tokens. It lags behind `tokens`
  // while it may be the start of a stop string, and leaves out what ended the sample.
  void Push(std::span<const int32_t> tokens, std::string_view text, bool last, ReplyParts& parts);

 private:
  enum class State : uint8_t { kHeader, kReasoning, kContent, kCall, kAsWritten };

  // A marker's bytes in the sample's text.
  struct Place {
    Marker marker;
    size_t begin, end;
  };

  struct Message {
    State state = State::kHeader;
    std::string author;                  // the header up to <|channel|>
    std::optional<std::string> channel;  // and from there on
    ToolCall call;
    std::string held;  // a header or a call as it was written, until it has been read
    bool has_text = false;
  };

  void TakeText(std::string_view text, ReplyParts& parts);
  void TakeMarker(Marker marker, ReplyParts& parts);
  void AddToHeader(std::string_view text);
  State ReadHeader();
  void EndMessage(std::string_view marker, ReplyParts& parts);
  void Write(std::string_view text, ReplyParts& parts);

  HarmonySyntax syntax_;
  Detokenizer detokenizer_;
  std::deque<Place> places_;  // which the text has not passed yet
  size_t spelled_ = 0;        // bytes of all tokens so far
  size_t read_ = 0;           // bytes of all text so far
  Message message_;
  bool has_reasoning_ = false, has_content_ = false;
};

}  // namespace lockstep::http::chat
