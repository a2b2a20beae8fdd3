#include "server/http/chat/chat_request.h"

#include "base/status.h"
#include "server/api/chats.h"
#include "server/api/translate.h"
#include "server/http/chat/conventions.h"
#include "server/http/chat/harmony_chat.h"
#include "server/http/chat/messages.h"

namespace lockstep::http::chat {
namespace {

absl::Status CheckTools(const Input& tools) {
  constexpr size_t kMaxBytes = 4 << 20;
  if (tools.text().size() > kMaxBytes) return Invalid("tools: the limit is %d bytes", kMaxBytes);
  if (!tools.is_null() && !tools.is_array()) return Invalid("tools: expected a list");
  for (int index = 0; const Input tool : tools) {
    if (!tool["function"]["name"].is_string()) {
      return Invalid(R"(tools[%d]: expected {"type": "function", "function": {"name": ...}})",
                     index);
    }
    ++index;
  }
  return absl::OkStatus();
}

bool EndsInsideReasoning(std::string_view text) {
  const size_t opened = text.rfind(kThink);
  return opened != std::string_view::npos && text.find(kThinkEnd, opened) == std::string_view::npos;
}

}  // namespace

ChatRequest::ChatRequest(const Call& call)
    : model_(call.engine().model()),
      messages_(call.body().Get("messages", Input())),
      tools_(call.body().Get("tools", Input())),
      kwargs_(call.body().Get("chat_template_kwargs", Input())),
      documents_(call.body().Get("documents", Input())),
      reasoning_effort_(call.body().Get<std::string>("reasoning_effort")),
      continue_final_message_(call.body().Get("continue_final_message", false)),
      add_generation_prompt_(call.body().Get("add_generation_prompt", !continue_final_message_)) {}

absl::StatusOr<ChatRequest> ChatRequest::Read(const Call& call) {
  ChatRequest request(call);
  call.body().OnlyOff({"media_io_kwargs", "mm_processor_kwargs"});
  LS_RETURN_IF_ERROR(CheckTools(request.tools_));
  if (const auto source = call.body().Get("chat_template", std::string()); !source.empty()) {
    LS_ASSIGN_OR_RETURN(request.own_template_, request.model_.chat_template->WithSource(source));
  }
  return request;
}

absl::StatusOr<std::string> ChatRequest::Render() const {
  LS_RETURN_IF_ERROR(TokenizerOf(model_).status());
  Chat chat{.add_generation_prompt = add_generation_prompt_,
            .continue_final_message = continue_final_message_};
  LS_ASSIGN_OR_RETURN(chat.messages, ParseChatField("messages", messages_.text()));
  LS_RETURN_IF_ERROR(AdaptMessages(chat_template(), chat.messages));
  if (tools_.size() > 0) {
    LS_ASSIGN_OR_RETURN(chat.tools, ParseChatField("tools", tools_.text()));
  }
  LS_ASSIGN_OR_RETURN(chat.kwargs, Kwargs());
  if (WritesHarmony(chat_template())) LS_RETURN_IF_ERROR(AdaptToHarmony(chat));
  return chat_template().Render(chat);
}

absl::StatusOr<Json> ChatRequest::Kwargs() const {
  if (!kwargs_.is_null() && !kwargs_.is_object()) {
    return Invalid("chat_template_kwargs: expected an object");
  }
  LS_ASSIGN_OR_RETURN(Json kwargs, ParseChatField("chat_template_kwargs", kwargs_.text()));
  if (!documents_.is_null()) {
    LS_ASSIGN_OR_RETURN(kwargs["documents"], ParseChatField("documents", documents_.text()));
  }
  if (reasoning_effort_) {
    // Templates refuse "none" as a level, or show it to the model. gpt-oss always reasons, so there
    // it is passed on to be refused.
    if (*reasoning_effort_ != "none" || WritesHarmony(chat_template())) {
      kwargs["reasoning_effort"] = *reasoning_effort_;
    }
    kwargs.emplace("enable_thinking", *reasoning_effort_ != "none");
  }
  return kwargs;
}

absl::StatusOr<ReplySyntax> ChatRequest::SyntaxAfter(std::string_view tail, bool parsed) const {
  ReplySyntax syntax{.reasoning = ReasoningAfter(tail)};
  if (!parsed || tools_.size() == 0) return syntax;
  syntax.tool_calls = ProbeCalls(chat_template()).format;
  if (!syntax.tool_calls) {
    return Invalid(
        R"(tool_choice is "auto", but the chat template writes tool calls in none of the formats )"
        R"(that are implemented, Qwen's, GLM's and gpt-oss's; pass "none" and parse the content )"
        "yourself");
  }
  if (syntax.tool_calls != ToolCallFormat::kHermes) syntax.types = ParameterTypes(tools_);
  return syntax;
}

std::optional<HarmonySyntax> ChatRequest::Harmony(bool parsed) const {
  if (model_.tokenizer == nullptr || !WritesHarmony(chat_template())) return std::nullopt;
  std::optional<HarmonySyntax> syntax = HarmonySyntax::Of(*model_.tokenizer);
  if (syntax) syntax->tool_calls = parsed && tools_.size() > 0;
  return syntax;
}

// A <think> further back may be a user's word, and so does not count.
Reasoning ChatRequest::ReasoningAfter(std::string_view tail) const {
  if (!KnowsReasoning(chat_template())) return Reasoning::kNone;
  if (tail.substr(0, tail.find_last_not_of('\n') + 1).ends_with(kThink)) return Reasoning::kOpen;
  if (!continue_final_message_) return Reasoning::kOptional;
  Input content;
  for (const Input message : messages_) content = message["content"];
  const std::string text = content.is_string() ? content.string() : std::string(content.text());
  return EndsInsideReasoning(text) ? Reasoning::kUnderWay : Reasoning::kNone;
}

}  // namespace lockstep::http::chat
