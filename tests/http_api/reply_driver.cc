// For test_chat_replies.py: reply_driver FOLDER, with the chat template in that folder.
//
// Each line of input is {"messages", "tools", "reply", "thinking"}. Each line of output has the
// chat as it is rendered after OpenAI's messages are adapted, and the reply's parts. It aborts if
// any cut of the reply changes those.

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/check.h"
#include "loaders/chat/chat_json.h"
#include "server/http/chat/conventions.h"
#include "server/http/chat/messages.h"
#include "server/http/chat/reply_parser.h"

namespace lockstep::http::chat {
namespace {

using Json = nlohmann::ordered_json;

Json PartsAtEveryCut(const ReplySyntax& syntax, std::string_view reply) {
  ReplyParts whole;
  ReplyParser(syntax).Push(reply, /*last=*/true, whole);
  ReplyParser bytewise(syntax);
  ReplyParts gathered;
  for (size_t cut = 0; cut <= reply.size(); ++cut) {
    bytewise.Push(reply.substr(cut, 1), /*last=*/cut == reply.size(), gathered);
    ReplyParser parser(syntax);
    ReplyParts parts;
    parser.Push(reply.substr(0, cut), /*last=*/false, parts);
    parser.Push(reply.substr(cut), /*last=*/true, parts);
    LS_CHECK(parts == whole);
  }
  LS_CHECK(gathered == whole);
  Json message = {{"role", "assistant"}, {"content", whole.content}};
  message["reasoning"] = whole.reasoning;
  for (const auto& [name, arguments] : whole.tool_calls) {
    message["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
  }
  return message;
}

Json Answer(const ChatTemplate& chat_template, const std::string& line) {
  Json input = ParseChatJson(line).value();
  Chat chat{.messages = input["messages"], .tools = input["tools"], .add_generation_prompt = false};
  if (input["reply"].is_string()) {
    const ReplySyntax syntax{input["thinking"] ? Reasoning::kOpen : Reasoning::kOptional,
                             ProbeCalls(chat_template).format,
                             ParameterTypes(Input(line)["tools"])};
    chat.messages.push_back(PartsAtEveryCut(syntax, input["reply"].get<std::string>()));
  }
  const Json last = chat.messages.back();
  LS_CHECK(AdaptMessages(chat_template, chat.messages).ok());
  return {{"message", last}, {"rendered", chat_template.Render(chat).value()}};
}

}  // namespace
}  // namespace lockstep::http::chat

// NOLINTNEXTLINE(bugprone-exception-escape): the test then fails.
int main(int /*argc*/, char** argv) {
  const auto chat_template = lockstep::ChatTemplate::Load(argv[1], {}, {}).value();
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << lockstep::http::chat::Answer(*chat_template, line) << '\n';
  }
}
