// The filters that turn one value into another. Those of sequences are in sequence_filters.cc.

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "loaders/chat/jinja/arithmetic.h"
#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/format.h"
#include "loaders/chat/jinja/json.h"
#include "loaders/chat/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

Value ApplyMethod(const Call& call, std::string_view method) {
  return CallMethod(Str(call.subject, call.sandbox), method, call.arguments, call.sandbox);
}

Value DefaultFilter(const Call& call) {
  const bool lacking =
      call[1].IsTrue() ? !call.subject.IsTrue() : call.subject.is(Value::kUndefined);
  return lacking ? call[0] : call.subject;
}

Value EscapeFilter(const Call& call) { return Escape(call.subject, call.sandbox); }

Value ReplaceFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  const Value count = call[2].is(Value::kNone) ? Value::Int(-1) : call[2];
  return CallMethod(Str(call.subject, sandbox).As(Value::kString), "replace",
                    {{Str(call[0], sandbox), Str(call[1], sandbox), count}}, sandbox);
}

Value TitleFilter(const Call& call) {
  const auto separates = [](std::string_view text) {
    const Character next = TakeCharacter(text);
    return IsSpace(next.code_point) || next.bytes.find_first_of("-({[<") == 0;
  };
  const Value string = Str(call.subject, call.sandbox);
  call.sandbox.Step(string.characters());
  Builder<Text> title(call.sandbox);
  for (std::string_view rest = string.text(); !rest.empty() && call.sandbox.ok();) {
    const bool starts_word = !separates(rest);
    title->Append(ToUpper(TakeCharacter(rest).bytes));
    const std::string_view word = rest;
    while (starts_word && !rest.empty() && !separates(rest)) TakeCharacter(rest);
    title->Append(ToLower(word.substr(0, word.size() - rest.size())));
  }
  return title.Finish(Value::kString);
}

// A string is itself, and a number stands for that many spaces.
Value Indentation(const Call& call, size_t index) {
  if (call[index].is(Value::kMarkup)) call.sandbox.Refuse("markup as an indentation");
  if (call[index].is_string()) return call[index];
  return Multiply(Value::String(" ", call.sandbox), Value::Int(call.Integer(index)), call.sandbox);
}

Value IndentFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  if (!call.subject.is_string()) return FailType(call.subject, "a string to indent", sandbox);
  const Value indentation = Indentation(call, 0);
  const Value lines = CallMethod(Add(call.subject, Value::String("\n", sandbox), sandbox),
                                 "splitlines", {}, sandbox);
  Builder<Text> text(sandbox);
  for (const Value& line : lines.items()) {
    const bool first = &line == lines.items().data();
    if (!first) text->Append("\n");
    if (first ? call[1].IsTrue() : call[2].IsTrue() || line.IsTrue()) text->Append(indentation);
    text->Append(line);
  }
  return text.Finish(call.subject.kind());
}

// transformers' own, which passes its arguments to json.dumps.
Value ToJsonFilter(const Call& call) {
  JsonStyle style{.ensure_ascii = call[0].IsTrue(), .sort_keys = call[3].IsTrue()};
  const Value indentation = call[1].is(Value::kNone) ? Value() : Indentation(call, 1);
  if (indentation.is_string()) style.indent = indentation.text();
  style.item_separator = style.indent ? "," : ", ";
  style.key_separator = ": ";
  if (!call[2].is(Value::kNone)) {
    const std::span<const Value> pair = call[2].items();
    const auto is_plain = [](const Value& item) { return item.is(Value::kString); };
    if (!call[2].is_indexed() || pair.size() != 2 || !std::ranges::all_of(pair, is_plain)) {
      call.sandbox.Refuse("`tojson` with separators other than a pair of strings");
      return {};
    }
    style.item_separator = pair[0].text();
    style.key_separator = pair[1].text();
  }
  return ToJson(call.subject, style, call.sandbox);
}

// The number that Python finds in a string, if it finds one.
std::optional<Value> ReadNumber(const Value& string, Sandbox& sandbox) {
  const std::string text(StripTrailingSpace(StripLeadingSpace(string.text())));
  sandbox.StepToScan(8 * string.text().size());
  // Python also reads underscores, and the digits and spaces of other scripts.
  bool foreign = false;
  for (const char byte : string.text()) {
    if (byte == '_' || !absl::ascii_isascii(byte)) {
      foreign = true;
    } else if (!absl::ascii_isdigit(byte) && !absl::ascii_isspace(byte) &&
               std::string_view("+-.aefintyAEFINTY").find(byte) == std::string_view::npos) {
      return std::nullopt;
    }
  }
  double real = 0;
  if (!foreign && !absl::SimpleAtod(text, &real)) return std::nullopt;
  if (foreign || !std::isfinite(real)) {
    sandbox.Refuse("reading %s as a number", Quoted(text));
    return std::nullopt;
  }
  int64_t integer = 0;
  return real != 0 && absl::SimpleAtoi(text, &integer) ? Value::Int(integer) : Value::Float(real);
}

// The subject as a number, or nothing if the filter's default applies.
std::optional<Value> NumberIn(const Call& call) {
  if (call.subject.is(Value::kUndefined)) FailType(call.subject, "", call.sandbox);
  if (call.subject.is_string()) return ReadNumber(call.subject, call.sandbox);
  return call.subject.is_number() ? std::optional(call.subject) : std::nullopt;
}

Value FloatFilter(const Call& call) {
  const std::optional<Value> number = NumberIn(call);
  if (!number) return call[0];
  if (number->is(Value::kBigInt)) call.sandbox.Refuse("`float` of an integer beyond 64 bits");
  return Value::Float(number->real());
}

Value IntFilter(const Call& call) {
  const std::optional<Value> number = NumberIn(call);
  if (!number) return call[0];
  if (number->is(Value::kBigInt)) return *number;
  if (number->is_integer()) return Value::Int(number->integer());
  if (std::abs(number->real()) < 0x1p63) return Value::Int(static_cast<int64_t>(number->real()));
  call.sandbox.Refuse("`int` of a number beyond 64 bits");
  return {};
}

}  // namespace

const Builtins& ValueFilters() {
  const Value no = Value::Bool(false), none = Value::None();
  static const auto* const table = new Builtins{
      {"capitalize", [](const Call& call) { return ApplyMethod(call, "capitalize"); }},
      {"d", DefaultFilter, {{"default_value", Value::Constant("")}, {"boolean", no}}},
      {"default", DefaultFilter, {{"default_value", Value::Constant("")}, {"boolean", no}}},
      {"e", EscapeFilter},
      {"escape", EscapeFilter},
      {"float", FloatFilter, {{"default", Value::Float(0)}}},
      {"indent", IndentFilter, {{"width", Value::Int(4)}, {"first", no}, {"blank", no}}},
      {"int", IntFilter, {{"default", Value::Int(0)}}},
      {"lower", [](const Call& call) { return ApplyMethod(call, "lower"); }},
      {"replace", ReplaceFilter, {{"old"}, {"new"}, {"count", none}}},
      {"safe", [](const Call& call) { return Str(call.subject, call.sandbox).As(Value::kMarkup); }},
      {"string", [](const Call& call) { return Str(call.subject, call.sandbox); }},
      {"title", TitleFilter},
      {"tojson",
       ToJsonFilter,
       {{"ensure_ascii", no}, {"indent", none}, {"separators", none}, {"sort_keys", no}}},
      {"trim", [](const Call& call) { return ApplyMethod(call, "strip"); }, {{"chars", none}}},
      {"upper", [](const Call& call) { return ApplyMethod(call, "upper"); }},
  };
  return *table;
}

}  // namespace lockstep::jinja
