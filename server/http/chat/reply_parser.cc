#include "server/http/chat/reply_parser.h"

#include <algorithm>
#include <utility>

namespace lockstep::http::chat {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

size_t SkipNewlines(std::string_view& text) {
  const size_t count = std::min(text.find_first_not_of('\n'), text.size());
  text.remove_prefix(count);
  return count;
}

// How many bytes at the end of `text` may turn out to begin `tag`.
size_t PartialTag(std::string_view text, std::string_view tag) {
  size_t size = std::min(text.size(), tag.size() - 1);
  while (!text.ends_with(tag.substr(0, size))) --size;
  return size;
}

}  // namespace

ReplyParser::ReplyParser(const ReplySyntax& syntax) : syntax_(syntax) {
  if (syntax.reasoning == Reasoning::kOptional) state_ = State::kStart;
  if (syntax.reasoning == Reasoning::kOpen) EnterAfterTag(State::kReasoning);
  if (syntax.reasoning == Reasoning::kUnderWay) state_ = State::kReasoning;
}

void ReplyParser::Push(std::string_view text, bool last, ReplyParts& parts) {
  held_ += text;
  std::string_view rest = held_;
  const auto read = [&] {
    switch (state_) {
      case State::kStart:
        return ReadStart(rest, last);
      case State::kReasoning:
        return ReadReasoning(rest, last, parts);
      case State::kContent:
        return ReadContent(rest, last, parts);
      case State::kCall:
        return ReadCall(rest, last, parts);
    }
    return false;
  };
  while (read()) {
  }
  held_.erase(0, held_.size() - rest.size());
  if (last && !after_tag_) {
    (state_ == State::kReasoning ? parts.reasoning : parts.content).append(newlines_, '\n');
  }
}

bool ReplyParser::ReadStart(std::string_view& text, bool last) {
  newlines_ += SkipNewlines(text);
  if (text.starts_with(kThink)) {
    text.remove_prefix(kThink.size());
    return EnterAfterTag(State::kReasoning);
  }
  if (!last && kThink.starts_with(text)) return false;
  state_ = State::kContent;
  return true;
}

bool ReplyParser::ReadReasoning(std::string_view& text, bool last, ReplyParts& parts) {
  return WriteUntil(kThinkEnd, text, last, parts.reasoning) && EnterAfterTag(State::kContent);
}

bool ReplyParser::ReadContent(std::string_view& text, bool last, ReplyParts& parts) {
  if (!syntax_.tool_calls || attempts_left_ == 0) {
    Write(std::exchange(text, {}), parts.content);
    return false;
  }
  if (!WriteUntil(kCall, text, last, parts.content)) return false;
  state_ = State::kCall;
  searched_ = 0;
  return true;
}

// An argument may contain </tool_call>, so the call ends at the first one that completes it.
bool ReplyParser::ReadCall(std::string_view& text, bool last, ReplyParts& parts) {
  for (; attempts_left_ > 0 && syntax_.tool_calls; --attempts_left_) {
    const size_t end = text.find(kCallEnd, searched_);
    if (end == kNowhere) {
      searched_ = text.size() - PartialTag(text, kCallEnd);
      if (!last) return false;
      --attempts_left_;
      break;
    }
    if (auto call = ParseToolCall(*syntax_.tool_calls, text.substr(0, end), syntax_.types)) {
      parts.tool_calls.push_back(*std::move(call));
      text.remove_prefix(end + kCallEnd.size());
      // The newlines before the call still wait, to part any later text from the earlier.
      after_tag_ = true;
      state_ = State::kContent;
      return true;
    }
    searched_ = end + kCallEnd.size();
  }
  Write(kCall, parts.content);
  state_ = State::kContent;
  return true;
}

bool ReplyParser::WriteUntil(std::string_view tag, std::string_view& text, bool last,
                             std::string& to) {
  const size_t at = text.find(tag);
  const size_t certain = at != kNowhere ? at : text.size() - (last ? 0 : PartialTag(text, tag));
  Write(text.substr(0, certain), to);
  text.remove_prefix(at != kNowhere ? at + tag.size() : certain);
  return at != kNowhere;
}

void ReplyParser::Write(std::string_view text, std::string& to) {
  if (after_tag_) SkipNewlines(text);
  const size_t size = text.find_last_not_of('\n') + 1;
  if (size > 0) {
    to.append(std::exchange(newlines_, 0), '\n').append(text.substr(0, size));
    after_tag_ = false;
  }
  newlines_ += text.size() - size;
}

bool ReplyParser::EnterAfterTag(State state) {
  state_ = state;
  newlines_ = 0;
  after_tag_ = true;
  return true;
}

}  // namespace lockstep::http::chat
