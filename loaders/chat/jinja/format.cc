#include "loaders/chat/jinja/format.h"

#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "loaders/chat/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

// The fewest digits that give the same float back.
std::string FormatFloat(double value) {
  const bool plain = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::array<char, 32> buffer = {};
  std::string text(buffer.begin(), std::to_chars(buffer.begin(), buffer.end(), value, format).ptr);
  if (plain && text.find('.') == std::string::npos) text += ".0";
  return text;
}

std::string EscapeForRepr(const Character& character, char quote) {
  const int32_t c = character.code_point;
  if (c == quote || c == '\\') return {'\\', static_cast<char>(c)};
  if (IsPrintable(c)) return std::string(character.bytes);
  if (c == '\n') return "\\n";
  if (c == '\r') return "\\r";
  if (c == '\t') return "\\t";
  if (c <= 0xFF) return absl::StrFormat("\\x%02x", c);
  return c <= 0xFFFF ? absl::StrFormat("\\u%04x", c) : absl::StrFormat("\\U%08x", c);
}

void AppendQuoted(std::string_view text, Text& out) {
  const auto has = [&](char c) { return text.find(c) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  for (bool ok = out.Append(quote); ok && !text.empty();) {
    ok = out.Append(EscapeForRepr(TakeCharacter(text), quote[0]));
  }
  out.Append(quote);
}

void AppendRepr(const Value& value, Text& out, Sandbox& sandbox);

void AppendSequence(const Value& sequence, Text& out, Sandbox& sandbox) {
  const bool tuple = sequence.is(Value::kTuple);
  out.Append(tuple ? "(" : "[");
  const char* separator = "";
  for (const Value& item : sequence.items()) {
    if (!out.Append(std::exchange(separator, ", "))) return;
    AppendRepr(item, out, sandbox);
  }
  out.Append(!tuple ? "]" : sequence.items().size() == 1 ? ",)" : ")");
}

void AppendDict(const Value& dict, Text& out, Sandbox& sandbox) {
  out.Append("{");
  const char* separator = "";
  for (const auto& [key, value] : dict.entries()) {
    if (!out.Append(std::exchange(separator, ", "))) return;
    AppendRepr(key, out, sandbox);
    out.Append(": ");
    AppendRepr(value, out, sandbox);
  }
  out.Append("}");
}

void AppendRepr(const Value& value, Text& out, Sandbox& sandbox) {
  if (!sandbox.ok()) return;
  if (value.is(Value::kUndefined)) {
    out.Append("Undefined");
  } else if (value.is(Value::kNone)) {
    out.Append("None");
  } else if (value.is(Value::kBool)) {
    out.Append(value.IsTrue() ? "True" : "False");
  } else if (value.is_number()) {
    out.Append(FormatNumber(value));
  } else if (value.is(Value::kString)) {
    AppendQuoted(value.text(), out);
  } else if (value.is(Value::kMarkup)) {
    out.Append("Markup(");
    AppendQuoted(value.text(), out);
    out.Append(")");
  } else if (value.is(Value::kList) || value.is(Value::kTuple)) {
    AppendSequence(value, out, sandbox);
  } else if (value.is(Value::kDict)) {
    AppendDict(value, out, sandbox);
  } else if (value.name().empty()) {  // Python prints most of these with their address.
    sandbox.Refuse("printing a %s", value.type_name());
  } else {
    sandbox.Refuse("printing the %s `%s`", value.type_name(), value.name());
  }
}

}  // namespace

void AppendStr(const Value& value, Text& out, Sandbox& sandbox) {
  if (value.is_string()) {
    out.Append(value);
  } else if (!value.is(Value::kUndefined)) {
    AppendRepr(value, out, sandbox);
  }
}

Value Str(const Value& value, Sandbox& sandbox) {
  if (value.is_string()) return value;
  Builder<Text> text(sandbox);
  AppendStr(value, *text, sandbox);
  return text.Finish(Value::kString);
}

Value Escape(const Value& value, Sandbox& sandbox) {
  if (value.is(Value::kMarkup)) return value;
  const Value plain = Str(value, sandbox);
  Builder<Text> markup(sandbox);
  for (std::string_view rest = plain.text(); !rest.empty() && sandbox.ok();) {
    const std::string_view run = rest.substr(0, rest.find_first_of("&<>'\""));
    const std::string special(rest.substr(run.size(), 1));
    sandbox.StepToScan(run.size());
    markup->Append(run);
    markup->Append(absl::StrReplaceAll(
        special, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}));
    rest.remove_prefix(run.size() + special.size());
  }
  return markup.Finish(Value::kMarkup);
}

std::string FormatNumber(const Value& number) {
  if (number.is(Value::kBigInt)) return std::string(number.name());
  return number.is(Value::kFloat) ? FormatFloat(number.real()) : absl::StrCat(number.integer());
}

}  // namespace lockstep::jinja
