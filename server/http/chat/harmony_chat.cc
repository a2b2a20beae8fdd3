#include "server/http/chat/harmony_chat.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"

namespace lockstep::http::chat {
namespace {

using Json = nlohmann::ordered_json;

bool Instructs(const Json& message) {
  return message["role"] == "system" || message["role"] == "developer";
}

std::string StringAt(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

void AppendParagraph(std::string& text, const char* separator, const std::string& more) {
  text.append(text.empty() || more.empty() ? "" : separator).append(more);
}

// A template that takes parts gets them as a list.
std::string ContentOf(const Json& message) {
  if (!message.contains("content") || !message["content"].is_array()) {
    return StringAt(message, "content");
  }
  std::string text;
  for (const Json& part : message["content"]) AppendParagraph(text, "\n", StringAt(part, "text"));
  return text;
}

// A reply that was left as the model wrote it has these headers, on which the template raises.
void SplitChannels(Json& message) {
  constexpr std::string_view kAnalysis = "<|channel|>analysis<|message|>";
  constexpr std::string_view kFinal = "<|channel|>final<|message|>";
  const std::string written = StringAt(message, "content");
  std::string_view rest = written;
  const auto next_header = [&] { return std::min(rest.find(kAnalysis), rest.find(kFinal)); };
  if (next_header() == rest.npos) return;
  std::string thinking = StringAt(message, "reasoning"), content;
  for (bool analysis = false; !rest.empty();) {
    std::string_view body = rest.substr(0, next_header());
    rest.remove_prefix(body.size());
    for (const std::string_view frame : {"<|start|>assistant", "<|end|>", "<|return|>"}) {
      if (body.ends_with(frame)) body.remove_suffix(frame.size());
    }
    AppendParagraph(analysis ? thinking : content, "\n", std::string(body));
    analysis = rest.starts_with(kAnalysis);
    rest.remove_prefix(std::min(rest.size(), (analysis ? kAnalysis : kFinal).size()));
  }
  message["reasoning"] = std::move(thinking);
  message["content"] = std::move(content);
}

// The template shows either of them as the analysis before a call, and raises if it gets both.
void SetThinking(Json& message) {
  SplitChannels(message);
  std::string thinking = StringAt(message, "thinking");
  if (thinking.empty()) thinking = StringAt(message, "reasoning");
  if (thinking.empty()) return;
  if (message.contains("tool_calls")) {
    AppendParagraph(thinking, "\n", ContentOf(message));
    message["content"] = "";
  }
  message["thinking"] = std::move(thinking);
}

// The template renders a message's first call alone, and gives each result the last call's name. A
// result belongs to the call whose id it has, or else to the call in its own position.
void AppendCalls(Json message, std::span<Json> results, Json& messages) {
  Json calls = std::move(message["tool_calls"]);
  std::map<std::string, std::vector<size_t>> by_id;
  for (size_t i = 0; i < calls.size(); ++i) by_id[StringAt(calls[i], "id")].push_back(i);
  std::vector<std::vector<Json>> answers(calls.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const std::vector<size_t>& named = by_id[StringAt(results[i], "tool_call_id")];
    const size_t call = named.size() == 1 ? named[0] : std::min(i, calls.size() - 1);
    answers[call].push_back(std::move(results[i]));
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    message["tool_calls"] = Json::array({std::move(calls[i])});
    messages.push_back(std::exchange(message, {{"role", "assistant"}, {"content", ""}}));
    for (Json& answer : answers[i]) messages.push_back(std::move(answer));
  }
}

absl::StatusOr<Json> HarmonyMessages(std::span<Json> given) {
  Json messages = Json::array();
  size_t next = 0;
  std::string instructions;
  for (; next < given.size() && Instructs(given[next]); ++next) {
    AppendParagraph(instructions, "\n\n", ContentOf(given[next]));
  }
  if (next > 0) messages.push_back({{"role", given[0]["role"]}, {"content", instructions}});
  while (next < given.size()) {
    Json& message = given[next];
    const std::string role = message["role"];
    if (role != "user" && role != "assistant" && role != "tool") {
      return Invalid(
          "messages[%d].role is %s, which this model's template would leave out; after the system "
          "and developer messages that open the chat, use user, assistant or tool",
          next, Quoted(role));
    }
    const size_t first_result = ++next;
    if (role == "assistant") SetThinking(message);
    if (role != "assistant" || !message.contains("tool_calls")) {
      messages.push_back(std::move(message));
      continue;
    }
    while (next < given.size() && given[next]["role"] == "tool") ++next;
    AppendCalls(std::move(message), given.subspan(first_result, next - first_result), messages);
  }
  return messages;
}

}  // namespace

absl::Status AdaptToHarmony(Chat& chat) {
  if (chat.kwargs.contains("reasoning_effort")) {
    const std::string effort = StringAt(chat.kwargs, "reasoning_effort");
    if (effort != "low" && effort != "medium" && effort != "high") {
      return Invalid(R"(reasoning_effort is %s; this model knows "low", "medium" and "high")",
                     effort.empty() ? "empty or no string" : Quoted(effort));
    }
  }
  for (Json& tool : chat.tools) {
    Json& description = tool["function"]["description"];
    if (description.is_null()) description = "";
  }
  LS_ASSIGN_OR_RETURN(chat.messages, HarmonyMessages(chat.messages.get_ref<Json::array_t&>()));
  return absl::OkStatus();
}

}  // namespace lockstep::http::chat
