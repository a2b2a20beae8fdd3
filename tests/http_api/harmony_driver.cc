// For test_harmony_replies.py: harmony_driver TOKENIZER_JSON.
//
// Each line of input is {"prompt", "reply", "reasoning", "tool_calls"}, with two lists of ids and
// two flags. Each line of output is [reasoning, content, calls]. It aborts if those change when the
// reply comes token by token, or when its text lags behind its tokens.

#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/check.h"
#include "server/http/chat/harmony_parser.h"

namespace lockstep::http::chat {
namespace {

ReplyParts Streamed(HarmonyParser parser, const Tokenizer& tokenizer,
                    const std::vector<int32_t>& reply, size_t lag) {
  Detokenizer detokenizer(tokenizer, /*skip_special_tokens=*/false);
  ReplyParts parts;
  std::string held;
  for (const int32_t& token : reply) {
    held += detokenizer.Push(token);
    const size_t released = held.size() - std::min(lag, held.size());
    parser.Push({&token, 1}, held.substr(0, released), /*last=*/false, parts);
    held.erase(0, released);
  }
  parser.Push({}, held + detokenizer.Flush(), /*last=*/true, parts);
  return parts;
}

nlohmann::json Answer(const Tokenizer& tokenizer, const nlohmann::json& input) {
  std::optional<HarmonySyntax> syntax = HarmonySyntax::Of(tokenizer);
  if (!syntax) return nullptr;
  syntax->reasoning = input["reasoning"];
  syntax->tool_calls = input["tool_calls"];
  const std::vector<int32_t> prompt = input["prompt"], reply = input["reply"];
  const HarmonyParser parser(*syntax, prompt);
  ReplyParts whole;
  HarmonyParser(parser).Push(reply, tokenizer.Decode(reply, /*skip_special_tokens=*/false),
                             /*last=*/true, whole);
  for (const size_t lag : {0, 1, 4, 30}) LS_CHECK(Streamed(parser, tokenizer, reply, lag) == whole);
  nlohmann::json calls = nlohmann::json::array();
  for (const auto& [name, text] : whole.tool_calls) {
    calls.push_back(nlohmann::json::array({name, text}));
  }
  return nlohmann::json::array({whole.reasoning, whole.content, calls});
}

}  // namespace
}  // namespace lockstep::http::chat

// NOLINTNEXTLINE(bugprone-exception-escape): the test then fails.
int main(int /*argc*/, char** argv) {
  const auto tokenizer = lockstep::Tokenizer::Load(argv[1]).value();
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << lockstep::http::chat::Answer(*tokenizer, nlohmann::json::parse(line)) << '\n';
  }
}
