// The fields that describe a chat, which /v1/chat/completions and /tokenize share.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "loaders/chat/chat_template.h"
#include "server/http/call.h"
#include "server/http/chat/harmony_parser.h"
#include "server/http/chat/reply_parser.h"

namespace lockstep::http::chat {

class ChatRequest {
 public:
  // Asks the body for the fields. It is valid while the route runs.
  static absl::StatusOr<ChatRequest> Read(const Call& call);

  absl::StatusOr<std::string> Render() const;

  // How to read a reply to a prompt that ends with `tail`. It is an error if calls are to be
  // `parsed`, there are tools, and the template writes their calls in an unknown format.
  absl::StatusOr<ReplySyntax> SyntaxAfter(std::string_view tail, bool parsed) const;
  // The same for a model that replies in the harmony format, and nothing for any other.
  std::optional<HarmonySyntax> Harmony(bool parsed) const;

 private:
  explicit ChatRequest(const Call& call);

  const ChatTemplate& chat_template() const {
    return own_template_ != nullptr ? *own_template_ : *model_.chat_template;
  }
  absl::StatusOr<Json> Kwargs() const;
  Reasoning ReasoningAfter(std::string_view tail) const;

  const ModelInfo& model_;
  const Input messages_, tools_, kwargs_, documents_;
  const std::optional<std::string> reasoning_effort_;
  const bool continue_final_message_, add_generation_prompt_;
  std::unique_ptr<ChatTemplate> own_template_;
};

}  // namespace lockstep::http::chat
