#include "server/http/chat/tool_call.h"

#include <algorithm>

#include "loaders/json_syntax.h"
#include "server/http/input.h"
#include "server/http/json_text.h"

namespace lockstep::http::chat {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

std::string_view AfterSpace(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
}

std::string_view Trimmed(std::string_view text) {
  text = AfterSpace(text);
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool Skip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Takes the text up to `end` off the front, and `end` with it.
std::optional<std::string_view> Until(std::string_view& text, std::string_view end) {
  const size_t at = text.find(end);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view taken = text.substr(0, at);
  text.remove_prefix(at + end.size());
  return taken;
}

// No format escapes a value. It therefore ends at the first `end` that the next argument or the end
// of the call follows. If another `opening` comes before that, the model has left it unclosed.
std::optional<std::string_view> Value(std::string_view& text, std::string_view opening,
                                      std::string_view end, std::string_view next) {
  const char* const start = text.data();
  while (const auto piece = Until(text, end)) {
    text = AfterSpace(text);
    if (text.empty() || text.starts_with(next)) {
      const std::string_view value(start, piece->data() + piece->size());
      return value.find(opening) == std::string_view::npos ? std::optional(value) : std::nullopt;
    }
  }
  return std::nullopt;
}

bool IsName(std::string_view name) {
  return !name.empty() && name.find_first_of(" \t\r\n<>{}\"") == std::string_view::npos;
}

// Joins the arguments of a format that gives them one by one.
class CallBuilder {
 public:
  CallBuilder(std::string_view name, const ParameterTypes& types) : name_(name), types_(types) {}

  void Add(std::string_view key, std::string_view value) {
    if (!members_.empty()) members_ += ", ";
    members_ += JsonQuoted(key) + ": " + types_.ToJson(name_, std::string(key), value);
  }
  ToolCall Finish() const { return {name_, "{" + members_ + "}"}; }

 private:
  const std::string name_;
  const ParameterTypes& types_;
  std::string members_;
};

std::optional<ToolCall> ParseHermes(std::string_view text) {
  const auto object = CheckJsonObject(text);
  if (!object.ok()) return std::nullopt;
  const Input call(*object), name = call["name"], arguments = call["arguments"];
  if (!name.is_string() || name.string().empty()) return std::nullopt;
  if (arguments.is_object()) return ToolCall{name.string(), std::string(arguments.text())};
  // With any other member, the model has put the arguments somewhere else.
  return call.size() == 2 ? std::optional(ToolCall{name.string(), "{}"}) : std::nullopt;
}

std::optional<ToolCall> ParseQwenXml(std::string_view text, const ParameterTypes& types) {
  constexpr std::string_view kEnd = "</function>", kParameter = "<parameter=";
  if (!text.ends_with(kEnd)) return std::nullopt;
  text.remove_suffix(kEnd.size());
  const auto name = Skip(text, "<function=") ? Until(text, ">") : std::nullopt;
  if (!name || !IsName(*name)) return std::nullopt;
  CallBuilder call(*name, types);
  for (text = AfterSpace(text); !text.empty();) {
    const auto key = Skip(text, kParameter) ? Until(text, ">") : std::nullopt;
    auto value = key ? Value(text, "\n<parameter=", "</parameter>", kParameter) : std::nullopt;
    if (!key || !value) return std::nullopt;
    Skip(*value, "\n");
    if (value->ends_with('\n')) value->remove_suffix(1);
    call.Add(*key, *value);
  }
  return call.Finish();
}

std::optional<ToolCall> ParseGlm(std::string_view text, const ParameterTypes& types) {
  constexpr std::string_view kKey = "<arg_key>", kValue = "<arg_value>";
  const std::string_view name = text.substr(0, text.find(kKey));
  if (!IsName(Trimmed(name))) return std::nullopt;
  CallBuilder call(Trimmed(name), types);
  for (text.remove_prefix(name.size()); Skip(text, kKey);) {
    const auto key = Until(text, "</arg_key>");
    text = AfterSpace(text);
    const auto value =
        Skip(text, kValue) ? Value(text, kValue, "</arg_value>", kKey) : std::nullopt;
    if (!key || !value) return std::nullopt;
    call.Add(*key, *value);
  }
  return call.Finish();
}

}  // namespace

std::optional<ToolCall> ParseToolCall(ToolCallFormat format, std::string_view text,
                                      const ParameterTypes& types) {
  text = Trimmed(text);
  switch (format) {
    case ToolCallFormat::kHermes:
      return ParseHermes(text);
    case ToolCallFormat::kQwenXml:
      return ParseQwenXml(text, types);
    case ToolCallFormat::kGlm:
      return ParseGlm(text, types);
  }
  return std::nullopt;
}

}  // namespace lockstep::http::chat
