// vLLM's /tokenize, of a text or of a chat.

#include "base/status.h"
#include "server/api/translate.h"
#include "server/http/chat/chat_request.h"
#include "server/http/json_text.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

absl::StatusOr<std::string> PromptText(const Fields& body) {
  auto text = body.Require<std::string>("prompt");
  LS_RETURN_IF_ERROR(body.status());
  return text;
}

absl::StatusOr<std::string> ChatText(const Call& call) {
  LS_ASSIGN_OR_RETURN(const chat::ChatRequest request, chat::ChatRequest::Read(call));
  call.body().Only("response_format", {{"type", "text"}});
  LS_RETURN_IF_ERROR(call.body().status());
  return request.Render();
}

}  // namespace

absl::Status Tokenize(Call& call) {
  LS_RETURN_IF_ERROR(CheckModel(call));
  const Fields& body = call.body();
  body.OnlyOff({"return_token_strs"});
  const bool is_chat = body.Get<Input>("messages").has_value();
  const bool special = body.Get("add_special_tokens", !is_chat);
  LS_ASSIGN_OR_RETURN(const std::string text, is_chat ? ChatText(call) : PromptText(body));
  // It needs no step, and the RPC would make three more copies of the ids.
  LS_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerOf(call.engine().model()));
  JsonObject reply;
  {
    const auto ids = tokenizer->Encode(text, special);
    LS_RETURN_IF_ERROR(WithContext(ids.status(), is_chat ? "messages" : "prompt"));
    JsonList tokens;
    for (const int32_t id : *ids) tokens.Add(id);
    reply.AddText("tokens", tokens.text()).Add("count", ids->size());
  }
  reply.Add("max_model_len", call.info().max_model_len());
  return call.ReplyText(std::string(reply.text()));
}

}  // namespace lockstep::http
