#include "loaders/chat/jinja/json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "loaders/chat/jinja/compare.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/format.h"
#include "loaders/chat/jinja/unicode.h"
#include "loaders/utf8.h"

namespace lockstep::jinja {
namespace {

using nlohmann::ordered_json;

Value ImportText(std::string_view text, Sandbox& sandbox, Value::Kind kind = Value::kString) {
  if (ValidUtf8Length(text) == text.size()) return Value::String(text, sandbox, kind);
  sandbox.Fail("the text %s is not valid UTF-8", Quoted(text));
  return {};
}

Value ImportScalar(const ordered_json& json, Sandbox& sandbox) {
  if (json.is_boolean()) return Value::Bool(json.get<bool>());
  if (json.is_string()) return ImportText(json.get_ref<const std::string&>(), sandbox);
  if (json.is_binary()) {
    const std::string digits(json.get_binary().begin(), json.get_binary().end());
    return ImportText(digits, sandbox, Value::kBigInt);
  }
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    return ImportText(absl::StrCat(json.get<uint64_t>()), sandbox, Value::kBigInt);
  }
  if (json.is_number_integer()) return Value::Int(json.get<int64_t>());
  if (!json.is_number_float()) return Value::None();
  if (std::isfinite(json.get<double>())) return Value::Float(json.get<double>());
  sandbox.Fail("a number is not finite");
  return {};
}

Value Import(const ordered_json& json, int depth, Sandbox& sandbox) {
  if (!json.is_structured()) return ImportScalar(json, sandbox);
  if (depth == kMaxValueDepth) {
    sandbox.Fail("a value is nested deeper than the limit of %d levels", kMaxValueDepth);
    return {};
  }
  if (json.is_array()) {
    Builder<List> list(sandbox);
    for (const ordered_json& item : json) {
      if (!list->Add(Import(item, depth + 1, sandbox))) break;
    }
    return list.Finish(Value::kList);
  }
  Builder<Dict> dict(sandbox);
  for (const auto& [key, value] : json.get_ref<const ordered_json::object_t&>()) {
    if (!dict->Set(ImportText(key, sandbox), Import(value, depth + 1, sandbox))) break;
  }
  return dict.Finish(Value::kDict);
}

std::string EscapeForJson(int32_t c) {
  constexpr std::string_view kCharacters = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  const size_t place = c < 0x80 ? kCharacters.find(static_cast<char>(c)) : std::string_view::npos;
  if (place != std::string_view::npos) return {'\\', kLetters[place]};
  if (c <= 0xFFFF) return absl::StrFormat("\\u%04x", c);
  return absl::StrFormat("\\u%04x\\u%04x", 0xD800 + ((c - 0x10000) >> 10), 0xDC00 + (c & 0x3FF));
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out, Sandbox& sandbox)
      : style_(style), out_(out), sandbox_(sandbox) {}

  void Write(const Value& value) {
    if (value.is(Value::kNone)) {
      out_.Append("null");
    } else if (value.is(Value::kBool)) {
      out_.Append(value.IsTrue() ? "true" : "false");
    } else if (value.is_number()) {
      out_.Append(FormatNumber(value));
    } else if (value.is_string()) {
      WriteString(value.text());
    } else if (value.is(Value::kList) || value.is(Value::kTuple)) {
      WriteEach("[", value.items().size(), "]", [&](size_t i) { Write(value.items()[i]); });
    } else if (value.is(Value::kDict)) {
      WriteDict(value);
    } else {
      FailType(value, "a value that JSON can hold", sandbox_);
    }
  }

 private:
  using Entry = std::pair<Value, Value>;

  void WriteString(std::string_view text) {
    const auto is_plain = [this](uint8_t byte) {
      return byte >= ' ' && byte != '"' && byte != '\\' && (byte <= '~' || !style_.ensure_ascii);
    };
    out_.Append("\"");
    while (!text.empty() && sandbox_.ok()) {
      const size_t run = std::ranges::find_if_not(text, is_plain) - text.begin();
      sandbox_.StepToScan(run);
      out_.Append(text.substr(0, run));
      text.remove_prefix(run);
      if (!text.empty()) out_.Append(EscapeForJson(TakeCharacter(text).code_point));
    }
    out_.Append("\"");
  }

  void WriteDict(const Value& dict) {
    std::vector<const Entry*> entries;
    for (const Entry& entry : dict.entries()) entries.push_back(&entry);
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries, [this](const Entry* a, const Entry* b) {
        return std::is_lt(Order(a->first, b->first, sandbox_));
      });
    }
    WriteEach("{", entries.size(), "}", [&](size_t i) {
      const auto& [key, value] = *entries[i];
      const char* quote = key.is_string() ? "" : "\"";
      out_.Append(quote);
      Write(key);
      out_.Append(quote);
      out_.Append(style_.key_separator);
      Write(value);
    });
  }

  void WriteEach(const char* open, size_t count, const char* close, const auto& write) {
    out_.Append(open);
    ++level_;
    for (size_t i = 0; i < count && sandbox_.ok(); ++i) {
      if (i > 0) out_.Append(style_.item_separator);
      BreakLine();
      write(i);
    }
    --level_;
    if (count > 0) BreakLine();
    out_.Append(close);
  }

  void BreakLine() {
    if (!style_.indent) return;
    out_.Append("\n");
    for (int i = 0; i < level_ && sandbox_.ok(); ++i) out_.Append(*style_.indent);
  }

  const JsonStyle& style_;
  Text& out_;
  Sandbox& sandbox_;
  int level_ = 0;
};

}  // namespace

Value FromJson(const ordered_json& json, Sandbox& sandbox) { return Import(json, 0, sandbox); }

Value ToJson(const Value& value, const JsonStyle& style, Sandbox& sandbox) {
  Builder<Text> text(sandbox);
  JsonWriter(style, *text, sandbox).Write(value);
  return text.Finish(Value::kString);
}

}  // namespace lockstep::jinja
