// The methods of Python's str. Those of markup give markup.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/format.h"
#include "loaders/chat/jinja/unicode.h"
#include "loaders/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

Value LikeSubject(const Call& call, std::string_view text) {
  return Value::String(text, call.sandbox, call.subject.kind());
}

template <std::string (*kMap)(std::string_view)>
Value MapCase(const Call& call) {
  if (!call.sandbox.Step(call.subject.characters())) return {};
  return LikeSubject(call, kMap(call.subject.text()));
}

template <bool kLeft, bool kRight>
Value Strip(const Call& call) {
  const bool spaces = call[0].is(Value::kNone);
  absl::flat_hash_set<int32_t> chosen;
  for (std::string_view rest = spaces ? "" : call.String(0);
       !rest.empty() && call.sandbox.Step();) {
    chosen.insert(TakeCharacter(rest).code_point);
  }
  const auto strips = [&](const Utf8Unit& unit) {
    return (spaces ? IsSpace(unit.code_point) : chosen.contains(unit.code_point)) &&
           call.sandbox.Step();
  };
  std::string_view text = call.subject.text();
  while (kLeft && !text.empty() && strips(FirstUtf8Unit(text))) TakeCharacter(text);
  while (kRight && !text.empty() && strips(LastUtf8Unit(text))) {
    text.remove_suffix(LastUtf8Unit(text).size);
  }
  return text.size() == call.subject.text().size() ? call.subject : LikeSubject(call, text);
}

template <bool kStart>
Value HasAffix(const Call& call) {
  const std::string_view text = call.subject.text();
  const auto affixes = call[0].is(Value::kTuple) ? call[0].items() : std::span(&call[0], 1);
  return Value::Bool(std::ranges::any_of(affixes, [&](const Value& affix) {
    if (!affix.is_string()) FailType(affix, "a string or a tuple of strings", call.sandbox);
    return call.sandbox.StepToCopy(affix.text().size()) &&
           (kStart ? text.starts_with(affix.text()) : text.ends_with(affix.text()));
  }));
}

Value SplitAtSpaces(const Call& call, int64_t splits) {
  Builder<List> parts(call.sandbox);
  std::string_view rest = StripLeadingSpace(call.subject.text());
  for (; !rest.empty() && call.sandbox.ok(); --splits) {
    std::string_view after = splits == 0 ? "" : rest;
    while (!after.empty() && !IsSpace(FirstUtf8Unit(after).code_point)) TakeCharacter(after);
    parts->Add(LikeSubject(call, rest.substr(0, rest.size() - after.size())));
    rest = StripLeadingSpace(after);
  }
  return parts.Finish(Value::kList);
}

// A negative count sets no limit.
int64_t CountArgument(const Call& call, size_t index) {
  return std::max<int64_t>(call.Integer(index), -1);
}

Value Split(const Call& call) {
  const std::string_view text = call.subject.text();
  int64_t splits = CountArgument(call, 1);
  call.sandbox.StepToScan(text.size());
  if (call[0].is(Value::kNone)) return SplitAtSpaces(call, splits);
  const std::string_view separator = call.String(0);
  if (separator.empty()) call.sandbox.Fail("the separator of `split` is empty");
  Builder<List> parts(call.sandbox);
  for (size_t start = 0; call.sandbox.ok(); --splits) {
    const size_t end = splits == 0 ? kNowhere : FindText(text, separator, start);
    parts->Add(LikeSubject(call, text.substr(start, end - start)));
    if (end == kNowhere) break;
    start = end + separator.size();
  }
  return parts.Finish(Value::kList);
}

Value SplitLines(const Call& call) {
  Builder<List> lines(call.sandbox);
  call.sandbox.StepToScan(call.subject.text().size());
  for (std::string_view rest = call.subject.text(); !rest.empty() && call.sandbox.ok();) {
    const std::string_view line = rest;
    while (!rest.empty() && !IsLineBreak(FirstUtf8Unit(rest).code_point)) TakeCharacter(rest);
    lines->Add(LikeSubject(call, line.substr(0, line.size() - rest.size())));
    if (rest.starts_with("\r\n")) rest.remove_prefix(1);
    if (!rest.empty()) TakeCharacter(rest);
  }
  return lines.Finish(Value::kList);
}

Value Replace(const Call& call) {
  const std::string_view old = call.String(0);
  const Value replacement =
      call.subject.is(Value::kMarkup) ? Escape(call[1], call.sandbox) : call[1];
  if (!replacement.is_string()) return FailType(replacement, "a string", call.sandbox);
  std::string_view rest = call.subject.text();
  call.sandbox.StepToScan(rest.size());
  Builder<Text> text(call.sandbox);
  for (int64_t count = CountArgument(call, 2); count != 0 && call.sandbox.ok(); --count) {
    const size_t place = FindText(rest, old);
    if (place == kNowhere) break;
    text->Append(rest.substr(0, place));
    text->Append(replacement);
    rest.remove_prefix(place + old.size());
    if (!old.empty()) continue;
    // The empty string is found before each character, and at the end.
    if (rest.empty()) break;
    text->Append(TakeCharacter(rest).bytes);
  }
  text->Append(rest);
  return text.Finish(call.subject.kind());
}

Value JoinStrings(const Call& call) {
  const Value all = Iterate(call[0], call.sandbox);
  Builder<Text> text(call.sandbox);
  for (const Value& item : all.items()) {
    const Value piece = call.subject.is(Value::kMarkup) ? Escape(item, call.sandbox) : item;
    if (!piece.is_string()) return FailType(piece, "strings to join", call.sandbox);
    if (&item != all.items().data()) text->Append(call.subject);
    if (!text->Append(piece)) break;
  }
  return text.Finish(call.subject.kind());
}

Value FindPlace(const Call& call) {
  const std::string_view text = call.subject.text();
  call.sandbox.StepToScan(text.size());
  const size_t place = FindText(text, call.String(0));
  return Value::Int(place == kNowhere ? -1 : CountCharacters(text.substr(0, place)));
}

}  // namespace

const Builtins& StringMethods() {
  static const auto* const table = new Builtins{
      {"capitalize", MapCase<Capitalize>},
      {"endswith", HasAffix<false>, {{""}}},
      {"find", FindPlace, {{""}}},
      {"join", JoinStrings, {{""}}},
      {"lower", MapCase<ToLower>},
      {"lstrip", Strip<true, false>, {{"", Value::None()}}},
      {"replace", Replace, {{""}, {""}, {"", Value::Int(-1)}}},
      {"rstrip", Strip<false, true>, {{"", Value::None()}}},
      {"split", Split, {{"sep", Value::None()}, {"maxsplit", Value::Int(-1)}}},
      {"splitlines", SplitLines},
      {"startswith", HasAffix<true>, {{""}}},
      {"strip", Strip<true, true>, {{"", Value::None()}}},
      {"upper", MapCase<ToUpper>},
  };
  return *table;
}

}  // namespace lockstep::jinja
