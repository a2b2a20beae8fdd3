#include "clients/cli/prompts_file.h"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "loaders/chat/chat_json.h"
#include "loaders/input_file.h"
#include "loaders/utf8.h"

namespace lockstep::cli {
namespace {

// A string or a list of messages.
absl::StatusOr<nlohmann::ordered_json> PromptInJson(const std::string& line) {
  LS_ASSIGN_OR_RETURN(const nlohmann::ordered_json object, ParseChatJson(line));
  for (const char* key : {"messages", "prompt"}) {
    const auto found = object.find(key);
    if (found != object.end() && (found->is_string() || found->is_array())) return *found;
  }
  return Invalid(R"(expected an object whose "prompt" is a text, or that has "messages")");
}

absl::StatusOr<v1::TokenizeResponse> TokenizePrompt(const Client& client,
                                                    const nlohmann::ordered_json& prompt,
                                                    bool as_chat) {
  if (prompt.is_string() && !as_chat) return client.Tokenize(prompt.get<std::string>());
  nlohmann::ordered_json turn;
  turn.push_back({{"role", "user"}, {"content", prompt}});
  v1::Chat chat;
  chat.set_messages((prompt.is_string() ? turn : prompt).dump());
  return client.Tokenize(chat);
}

absl::StatusOr<std::vector<int32_t>> TokensOfLine(const Client& client, const PromptsFile& file,
                                                  const std::string& line) {
  if (ValidUtf8Length(line) < line.size()) return Invalid("it is not UTF-8; save the file so");
  nlohmann::ordered_json prompt = line;
  if (absl::EndsWithIgnoreCase(file.path, ".jsonl")) {
    LS_ASSIGN_OR_RETURN(prompt, PromptInJson(line));
  }
  LS_ASSIGN_OR_RETURN(const v1::TokenizeResponse reply, TokenizePrompt(client, prompt, file.chat));
  if (reply.token_ids().empty()) return Invalid("the prompt is empty");
  if (reply.token_ids_size() >= file.max_model_len) {
    return Invalid("the prompt has %d tokens, which leaves no room in max_model_len, %d",
                   reply.token_ids_size(), file.max_model_len);
  }
  return std::vector<int32_t>(reply.token_ids().begin(), reply.token_ids().end());
}

}  // namespace

absl::StatusOr<std::vector<std::vector<int32_t>>> ReadPrompts(const Client& client,
                                                              const PromptsFile& file) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::ifstream lines(file.path, std::ios::binary);
  if (!lines) return FileError(errno, file.path);
  std::vector<std::vector<int32_t>> prompts;
  std::string line;
  for (int number = 1; std::ssize(prompts) < file.most_prompts && std::getline(lines, line);
       ++number) {
    // Files that were joined have a mark at the start of each.
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    if (line.ends_with('\r')) line.pop_back();
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    absl::StatusOr<std::vector<int32_t>> tokens = TokensOfLine(client, file, line);
    LS_RETURN_IF_ERROR(
        WithContext(tokens.status(), absl::StrCat(ShownPath(file.path), ", line ", number)));
    prompts.push_back(*std::move(tokens));
  }
  if (lines.bad()) return FileError(errno, file.path);
  if (prompts.empty()) return Invalid("%s holds no prompt", ShownPath(file.path));
  return prompts;
}

}  // namespace lockstep::cli
