#include "server/http/chat/messages.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/status.h"
#include "loaders/chat/chat_json.h"
#include "loaders/chat/media.h"
#include "server/http/chat/conventions.h"

namespace lockstep::http::chat {
namespace {

using Json = nlohmann::ordered_json;

// Clients send back a reply's message with all its unset fields, and templates test for the key.
void DropNulls(Json& object) {
  Json::object_t kept;
  for (auto& [key, value] : object.get_ref<Json::object_t&>()) {
    if (!value.is_null()) kept.emplace_back(key, std::move(value));
  }
  object = std::move(kept);
}

bool HasString(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string();
}

class Adapter {
 public:
  explicit Adapter(const ChatTemplate& chat_template) : template_(chat_template) {}

  absl::Status Messages(Json& messages) { return Each("messages", messages, &Adapter::Message); }

 private:
  // `place` is the item's path, for errors.
  using Adapt = absl::Status (Adapter::*)(const std::string& place, Json& item);

  absl::Status Each(const std::string& name, Json& list, Adapt adapt) {
    if (!list.is_array()) return Invalid("%s: expected a list", name);
    for (int index = 0; Json & item : list) {
      const std::string place = absl::StrCat(name, "[", index++, "]");
      if (!item.is_object()) return Invalid("%s: expected an object", place);
      DropNulls(item);
      LS_RETURN_IF_ERROR((this->*adapt)(place, item));
    }
    return absl::OkStatus();
  }

  absl::Status Message(const std::string& place, Json& message) {
    if (!HasString(message, "role")) return Invalid("%s.role: expected a string", place);
    if (message["role"] == "developer" && !Known(developer_, KnowsDeveloperRole)) {
      message["role"] = "system";
    }
    LS_RETURN_IF_ERROR(Content(place + ".content", message["role"] == "tool", message["content"]));
    std::optional<std::string> reasoning;
    for (const char* key : {"reasoning", "reasoning_content"}) {
      if (!message.contains(key)) continue;
      if (!HasString(message, key)) return Invalid("%s.%s: expected a string", place, key);
      if (!reasoning || reasoning->empty()) reasoning = message[key].get<std::string>();
    }
    if (reasoning) {
      message["reasoning"] = *reasoning;
      message["reasoning_content"] = *reasoning;
    }
    if (!message.contains("tool_calls")) return absl::OkStatus();
    LS_RETURN_IF_ERROR(Each(place + ".tool_calls", message["tool_calls"], &Adapter::Call));
    if (message["tool_calls"].empty()) {
      message.erase("tool_calls");
    } else if (message["content"] == Json("") && Known(calls_, ProbeCalls).null_content) {
      message["content"] = nullptr;
    }
    return absl::OkStatus();
  }

  // GLM's templates take a user's parts, and would print a tool's as Python's dicts.
  absl::Status Content(const std::string& place, bool of_tool, Json& content) {
    if (content.is_null()) content = "";
    if (content.is_string()) return absl::OkStatus();
    if (!content.is_array()) return Invalid("%s: expected a string or a list of parts", place);
    LS_RETURN_IF_ERROR(Each(place, content, &Adapter::Part));
    if (!of_tool && !content.empty() && Known(parts_, TakesParts)) return absl::OkStatus();
    std::string joined;
    for (const Json& part : content) {
      joined.append(&part == &content[0] ? "" : "\n").append(part["text"].get<std::string>());
    }
    content = std::move(joined);
    return absl::OkStatus();
  }

  absl::Status Part(const std::string& place, Json& part) {
    if (HasString(part, "type") && part["type"] != "text") {
      return Invalid("%s.type is %s; only text is implemented", place,
                     Quoted(part["type"].get<std::string>()));
    }
    LS_RETURN_IF_ERROR(RefuseMedia(place, part));
    if (!HasString(part, "text")) return Invalid("%s.text: expected a string", place);
    part["type"] = "text";
    return absl::OkStatus();
  }

  absl::Status Call(const std::string& place, Json& call) {
    Json& function = call["function"];
    if (!HasString(function, "name")) return Invalid("%s.function.name: expected a string", place);
    Json& arguments = function["arguments"];
    if (arguments.is_null() || arguments == Json("")) arguments = "{}";
    if (arguments.is_string()) {
      if (Known(calls_, ProbeCalls).arguments_as_text) return absl::OkStatus();
      absl::StatusOr<Json> parsed = ParseChatJson(arguments.get<std::string>());
      LS_RETURN_IF_ERROR(WithContext(parsed.status(), place + ".function.arguments"));
      arguments = *std::move(parsed);
    }
    if (arguments.is_object()) return absl::OkStatus();
    return Invalid("%s.function.arguments: expected the text of a JSON object", place);
  }

  // Most chats need no probe, and none needs one twice.
  template <typename T>
  const T& Known(std::optional<T>& answer, T (*probe)(const ChatTemplate&)) const {
    if (!answer) answer = probe(template_);
    return *answer;
  }

  const ChatTemplate& template_;
  std::optional<bool> developer_, parts_;
  std::optional<CallConventions> calls_;
};

}  // namespace

absl::Status AdaptMessages(const ChatTemplate& chat_template, Json& messages) {
  return Adapter(chat_template).Messages(messages);
}

}  // namespace lockstep::http::chat
