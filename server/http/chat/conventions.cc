#include "server/http/chat/conventions.h"

#include <nlohmann/json.hpp>

#include "server/http/chat/reply_parser.h"

namespace lockstep::http::chat {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kQuestion = "probe_question";
constexpr const char* kTool = "probe_tool";
constexpr const char* kArguments = R"({"probe_key": "probe_value"})";

// Empty if the template refuses them.
std::string Rendered(const ChatTemplate& chat_template, Json messages, Json tools = nullptr) {
  Chat chat;
  chat.messages = std::move(messages);
  chat.tools = std::move(tools);
  chat.add_generation_prompt = false;
  return chat_template.Render(chat).value_or("");
}

Json Question(Json content) { return {{"role", "user"}, {"content", std::move(content)}}; }

// What the template writes after the question. Before it, it may explain calls by example.
std::string RenderedCall(const ChatTemplate& chat_template, const CallConventions& conventions) {
  const Json schema = {{"type", "object"},
                       {"properties", {{"probe_key", {{"type", "string"}, {"description", ""}}}}}};
  const Json tool = {{"type", "function"},
                     {"function", {{"name", kTool}, {"description", ""}, {"parameters", schema}}}};
  const Json arguments = conventions.arguments_as_text ? Json(kArguments) : Json::parse(kArguments);
  const Json call = {{"id", "probecall"},
                     {"type", "function"},
                     {"function", {{"name", kTool}, {"arguments", arguments}}}};
  const Json answer = {{"role", "assistant"},
                       {"content", conventions.null_content ? Json() : Json("")},
                       {"tool_calls", Json::array({call})}};
  const std::string text =
      Rendered(chat_template, Json::array({Question(kQuestion), answer}), Json::array({tool}));
  return text.substr(std::min(text.rfind(kQuestion), text.size()));
}

std::optional<ToolCallFormat> FormatOf(const std::string& text) {
  using enum ToolCallFormat;
  for (const ToolCallFormat format : {kHermes, kQwenXml, kGlm}) {
    const ReplySyntax syntax{.tool_calls = format};
    ReplyParts parts;
    ReplyParser(syntax).Push(text, /*last=*/true, parts);
    if (parts.tool_calls.size() == 1 && parts.tool_calls[0].name == kTool &&
        Json::parse(parts.tool_calls[0].arguments, nullptr, false) == Json::parse(kArguments)) {
      return format;
    }
  }
  return std::nullopt;
}

bool Mentions(const ChatTemplate& chat_template, std::string_view text) {
  return chat_template.source(/*with_tools=*/false).find(text) != std::string_view::npos;
}

}  // namespace

CallConventions ProbeCalls(const ChatTemplate& chat_template) {
  for (const bool null_content : {false, true}) {
    for (const bool arguments_as_text : {false, true}) {
      CallConventions conventions{arguments_as_text, null_content};
      const std::string text = RenderedCall(chat_template, conventions);
      if (text.find("probe_value") == std::string::npos) continue;
      conventions.format = FormatOf(text);
      return conventions;
    }
  }
  return {};
}

bool TakesParts(const ChatTemplate& chat_template) {
  const Json parts = Json::array({{{"type", "text"}, {"text", kQuestion}}});
  const std::string text = Rendered(chat_template, Json::array({Question(parts)}));
  return !text.empty() && text == Rendered(chat_template, Json::array({Question(kQuestion)}));
}

bool KnowsDeveloperRole(const ChatTemplate& chat_template) {
  return Mentions(chat_template, "'developer'") || Mentions(chat_template, R"("developer")");
}

bool KnowsReasoning(const ChatTemplate& chat_template) {
  return Mentions(chat_template, kThink) || Mentions(chat_template, kThinkEnd);
}

bool WritesHarmony(const ChatTemplate& chat_template) {
  return Mentions(chat_template, "<|channel|>") && Mentions(chat_template, "<|message|>");
}

}  // namespace lockstep::http::chat
