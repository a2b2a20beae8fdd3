#include "loaders/chat/chat_template.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "loaders/chat/chat_json.h"
#include "loaders/chat/continuation.h"
#include "loaders/chat/jinja/template.h"
#include "loaders/chat/template_files.h"

namespace lockstep {
namespace {

using nlohmann::ordered_json;

// apply_chat_template's own parameters, which never reach a template as further variables.
constexpr std::string_view kChatParameters[] = {"add_generation_prompt",
                                                "chat_template",
                                                "continue_final_message",
                                                "conversation",
                                                "conversations",
                                                "max_length",
                                                "messages",
                                                "padding",
                                                "return_assistant_tokens_mask",
                                                "return_dict",
                                                "return_tensors",
                                                "self",
                                                "tokenize",
                                                "tokenizer_kwargs",
                                                "tools",
                                                "truncation"};

absl::Status CheckListOfObjects(const ordered_json& list, std::string_view name) {
  if (!list.is_array()) return Invalid("%s is a JSON %s; expected a list", name, list.type_name());
  for (size_t i = 0; i < list.size(); ++i) {
    if (list[i].is_object()) continue;
    return Invalid("%s[%d] is a JSON %s; expected an object", name, i, list[i].type_name());
  }
  return absl::OkStatus();
}

absl::Status CheckTemplateKwargs(const ordered_json& kwargs, std::string_view name) {
  if (!kwargs.is_object()) {
    return Invalid("%s is a JSON %s; expected an object", name, kwargs.type_name());
  }
  for (const auto& [key, value] : kwargs.get_ref<const ordered_json::object_t&>()) {
    if (key == "chat_template") {
      return Invalid(
          "%s cannot set chat_template; a request's own template goes in its chat_template field, "
          "and needs --trust-request-chat-template",
          name);
    }
    if (std::ranges::count(kChatParameters, key) > 0) {
      return Invalid("%s cannot set %s, which is not one of a template's own variables", name, key);
    }
    if (key == "documents" && !value.is_null()) {
      LS_RETURN_IF_ERROR(CheckListOfObjects(value, absl::StrFormat("%s.documents", name)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckChatShape(const Chat& chat) {
  LS_RETURN_IF_ERROR(CheckListOfObjects(chat.messages, "messages"));
  if (chat.messages.empty()) return Invalid("messages is empty; give at least one");
  if (!chat.tools.is_null()) LS_RETURN_IF_ERROR(CheckListOfObjects(chat.tools, "tools"));
  if (chat.continue_final_message && chat.add_generation_prompt) {
    return Invalid("continue_final_message and add_generation_prompt are both set; choose one");
  }
  if (chat.kwargs.is_null()) return absl::OkStatus();
  return CheckTemplateKwargs(chat.kwargs, "chat_template_kwargs");
}

absl::StatusOr<ordered_json> ReadChatDefaults(const ChatTemplate::SpecialTokens& special_tokens,
                                              std::string_view default_kwargs) {
  constexpr char kFlag[] = "--default-chat-template-kwargs";
  ordered_json defaults = special_tokens;
  if (default_kwargs.empty()) return defaults;
  const absl::StatusOr<ordered_json> kwargs = ParseChatJson(default_kwargs);
  LS_RETURN_IF_ERROR(WithContext(kwargs.status(), kFlag));
  LS_RETURN_IF_ERROR(CheckTemplateKwargs(*kwargs, kFlag));
  defaults.update(*kwargs);
  return defaults;
}

void AddChatVariables(const ordered_json& object, jinja::Template::Variables& variables) {
  if (object.is_null()) return;
  for (const auto& [name, value] : object.get_ref<const ordered_json::object_t&>()) {
    variables[name] = &value;
  }
}

}  // namespace

struct ChatTemplate::Variant {
  explicit Variant(const absl::Status& failure) : parsed(failure) {}

  explicit Variant(TemplateFile file)
      : source(std::move(file.source)), parsed(jinja::Template::Parse(source)) {
    if (!parsed.ok()) parsed = WithContext(parsed.status(), file.origin);
  }

  std::string source;
  absl::StatusOr<jinja::Template> parsed;
};

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(
    const std::filesystem::path& folder, const SpecialTokens& special_tokens,
    const ChatOptions& options) {
  std::unique_ptr<ChatTemplate> loaded(new ChatTemplate);
  LS_ASSIGN_OR_RETURN(loaded->defaults_, ReadChatDefaults(special_tokens, options.default_kwargs));
  loaded->trust_requests_ = options.trust_requests;
  if (!options.template_file.empty()) {
    absl::StatusOr<TemplateFile> file = ReadTemplateFile(options.template_file);
    LS_RETURN_IF_ERROR(WithContext(file.status(), "--chat-template"));
    const auto variant = std::make_shared<const Variant>(*std::move(file));
    LS_RETURN_IF_ERROR(WithContext(variant->parsed.status(), "--chat-template"));
    loaded->variants_[kDefaultTemplate] = variant;
  } else if (auto files = ReadTemplateFiles(folder); files.ok()) {
    for (auto& [name, file] : *files) {
      loaded->variants_[name] = std::make_shared<const Variant>(std::move(file));
    }
  } else {
    loaded->variants_[kDefaultTemplate] = std::make_shared<const Variant>(files.status());
  }
  return loaded;
}

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::WithSource(
    std::string_view jinja) const {
  if (!trust_requests_) {
    return Invalid(
        "the request has a chat_template of its own, which needs a daemon that was started with "
        "--trust-request-chat-template");
  }
  const auto named = variants_.find(jinja);
  const auto variant =
      named != variants_.end()
          ? named->second
          : std::make_shared<const Variant>(TemplateFile{"chat_template", std::string(jinja)});
  LS_RETURN_IF_ERROR(variant->parsed.status());
  auto own = std::make_unique<ChatTemplate>(*this);
  own->variants_ = {{kDefaultTemplate, variant}};
  return own;
}

absl::StatusOr<std::string> ChatTemplate::Render(const Chat& chat) const {
  LS_RETURN_IF_ERROR(CheckChatShape(chat));
  LS_ASSIGN_OR_RETURN(const Variant* variant, Choose(!chat.tools.is_null()));
  std::optional<Continuation> continuation;
  if (chat.continue_final_message) {
    if (variant->source.find("content") == std::string::npos) {
      return Invalid("continue_final_message is set, but the chat template shows no content");
    }
    LS_ASSIGN_OR_RETURN(continuation, Continuation::Mark(chat.messages));
  }
  const ordered_json none, add_generation_prompt = chat.add_generation_prompt;
  jinja::Template::Variables variables = {{"documents", &none}};
  AddChatVariables(defaults_, variables);
  AddChatVariables(chat.kwargs, variables);
  variables["messages"] = continuation ? &continuation->messages() : &chat.messages;
  variables["tools"] = &chat.tools;
  variables["add_generation_prompt"] = &add_generation_prompt;
  absl::StatusOr<std::string> text = variant->parsed->Render(variables);
  LS_RETURN_IF_ERROR(WithContext(text.status(), "the chat template"));
  return continuation ? continuation->Cut(*std::move(text)) : std::move(text);
}

absl::Status ChatTemplate::status() const { return Choose(/*with_tools=*/false).status(); }

std::vector<std::string> ChatTemplate::problems() const {
  std::vector<std::string> problems;
  for (const auto& [name, variant] : variants_) {
    if (!variant->parsed.ok()) problems.emplace_back(variant->parsed.status().message());
  }
  return problems;
}

std::string_view ChatTemplate::source(bool with_tools) const {
  const Variant* variant = Find(with_tools);
  return variant != nullptr ? variant->source : std::string_view();
}

const ChatTemplate::Variant* ChatTemplate::Find(bool with_tools) const {
  auto found = with_tools ? variants_.find(kToolUseTemplate) : variants_.end();
  if (found == variants_.end()) found = variants_.find(kDefaultTemplate);
  return found != variants_.end() ? found->second.get() : nullptr;
}

absl::StatusOr<const ChatTemplate::Variant*> ChatTemplate::Choose(bool with_tools) const {
  const Variant* variant = Find(with_tools);
  if (variant != nullptr && variant->parsed.ok()) return variant;
  std::string reason = "the model has no chat template";
  if (variant != nullptr) {
    reason = absl::StrCat("the model's chat template cannot be used: ",
                          variant->parsed.status().message());
  } else if (!variants_.empty()) {
    const auto name = [](std::string* out, const auto& entry) { *out += Quoted(entry.first); };
    reason = absl::StrCat("the model has no default among its chat templates ",
                          absl::StrJoin(variants_, ", ", name));
  }
  return absl::FailedPreconditionError(
      absl::StrCat(reason, "; start the daemon with --chat-template FILE, or send a prompt"));
}

}  // namespace lockstep
