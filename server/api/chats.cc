#include "server/api/chats.h"

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "loaders/chat/chat_json.h"
#include "loaders/chat/chat_template.h"
#include "loaders/chat/media.h"

namespace lockstep {

absl::StatusOr<nlohmann::ordered_json> ParseChatField(const char* name, std::string_view text) {
  if (text.empty()) return nlohmann::ordered_json();
  absl::StatusOr<nlohmann::ordered_json> value = ParseChatJson(text);
  LS_RETURN_IF_ERROR(WithContext(value.status(), name));
  return value;
}

absl::StatusOr<std::string> RenderChat(const v1::Chat& proto, const ChatTemplate& served) {
  Chat chat;
  LS_ASSIGN_OR_RETURN(chat.messages, ParseChatField("messages", proto.messages()));
  LS_RETURN_IF_ERROR(RefuseMediaInMessages(chat.messages));
  LS_ASSIGN_OR_RETURN(chat.tools, ParseChatField("tools", proto.tools()));
  LS_ASSIGN_OR_RETURN(chat.kwargs,
                      ParseChatField("chat_template_kwargs", proto.chat_template_kwargs()));
  chat.continue_final_message = proto.continue_final_message();
  chat.add_generation_prompt = proto.has_add_generation_prompt() ? proto.add_generation_prompt()
                                                                 : !chat.continue_final_message;
  if (proto.chat_template().empty()) return served.Render(chat);
  LS_ASSIGN_OR_RETURN(const auto own, served.WithSource(proto.chat_template()));
  return own->Render(chat);
}

}  // namespace lockstep
