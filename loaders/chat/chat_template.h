// A model's chat template, which turns messages into the text of a prompt exactly as transformers'
// apply_chat_template does. docs/chat-templates.md says where it comes from and what it may use.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loaders/chat/chat_options.h"

namespace lockstep {

// ParseChatJson reads the JSON fields from text without changing a number.
struct Chat {
  nlohmann::ordered_json messages;  // a list of objects
  nlohmann::ordered_json tools;     // a list of objects, or null
  nlohmann::ordered_json kwargs;    // an object of further variables, or null
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// Immutable, and safe to use from any thread.
class ChatTemplate {
 public:
  // By role, such as {"bos_token": "<s>"}. Each is a variable of the template.
  using SpecialTokens = std::map<std::string, std::string>;

  // Only a fault in `options` is an error. If the folder has no template, or one that cannot be
  // used, then `status` and `Render` say so.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const std::filesystem::path& folder,
                                                            const SpecialTokens& special_tokens,
                                                            const ChatOptions& options);

  // For a request that brings its own Jinja, or names another of the model's templates. Fails
  // unless the options trust requests.
  absl::StatusOr<std::unique_ptr<ChatTemplate>> WithSource(std::string_view jinja) const;

  // The text is valid UTF-8. This may take seconds, so keep it off threads that others wait for.
  absl::StatusOr<std::string> Render(const Chat& chat) const;

  // Why no chat without tools can be rendered, or OK.
  absl::Status status() const;

  // For the log: why each of the model's templates that cannot be used cannot be.
  std::vector<std::string> problems() const;

  // The Jinja that renders a chat with tools, or without. It is empty if there is none.
  std::string_view source(bool with_tools) const;

  // The variables that a chat has unless its kwargs replace them: the special tokens and the
  // options' default kwargs.
  const nlohmann::ordered_json& defaults() const { return defaults_; }

 private:
  struct Variant;

  ChatTemplate() = default;
  const Variant* Find(bool with_tools) const;                    // null if there is none
  absl::StatusOr<const Variant*> Choose(bool with_tools) const;  // one that has been parsed

  std::map<std::string, std::shared_ptr<const Variant>, std::less<>> variants_;  // by name
  nlohmann::ordered_json defaults_;
  bool trust_requests_ = false;
};

}  // namespace lockstep
