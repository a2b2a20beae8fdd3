// A chat completion's JSON, whole or as a stream of chunks.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/http/chat/harmony_parser.h"
#include "server/http/chat/reply_parser.h"
#include "server/http/sglang_meta_info.h"
#include "server/http/vllm_request.h"

namespace lockstep::http::chat {

// What a reply needs to know of its request.
struct ChatShape : vllm::Shape {
  ReplySyntax syntax;
  std::optional<HarmonySyntax> harmony;  // in its place
  bool include_reasoning = true;
  bool parallel_tool_calls = true;  // Otherwise only the first is given.
  bool prompt_ids_in_choices = false;
  std::optional<std::string> prompt_text;
  std::optional<sglang::Shape> meta_info;
};

std::unique_ptr<ReplyFormat> NewChatFormat(ChatShape shape);

}  // namespace lockstep::http::chat
