// The functions that every template can call: Jinja2's, and the two that transformers adds.

#include <array>
#include <ctime>
#include <string>

#include "absl/numeric/int128.h"
#include "base/status.h"
#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/format.h"

namespace lockstep::jinja {
namespace {

template <Value::Kind kKind>
Value MakeMapping(const Call& call) {
  const std::vector<Value>& positional = call.arguments.positional;
  if (positional.size() > 1 || (!positional.empty() && !call[0].is(Value::kDict))) {
    call.sandbox.Refuse("`dict` or `namespace` of anything but one dict and named arguments");
  }
  Builder<Dict> mapping(call.sandbox);
  for (const Value& source : positional) {
    for (const auto& [key, value] : source.entries()) mapping->Set(key, value);
  }
  for (const auto& [key, value] : call.arguments.named) mapping->Set(key, value);
  return mapping.Finish(kKind);
}

Value MakeRange(const Call& call) {
  constexpr size_t kLongest = 100'000;  // in Jinja2's sandbox
  const size_t given = call.arguments.positional.size();
  if (given < 1 || given > 3 || !call.arguments.named.empty()) {
    call.sandbox.Fail("`range` takes one to three integers");
    return {};
  }
  const int64_t start = given > 1 ? call.Integer(0) : 0, stop = call.Integer(given > 1 ? 1 : 0);
  const int64_t step = given > 2 ? call.Integer(2) : 1;
  if (step == 0) call.sandbox.Fail("the step of `range` is zero");
  Builder<List> range(call.sandbox);
  for (absl::int128 i = start; (step > 0 ? i < stop : i > stop) && call.sandbox.ok(); i += step) {
    if (range->items().size() == kLongest) {
      call.sandbox.Fail("a range is longer than the limit of %d", kLongest);
    }
    range->Add(Value::Int(static_cast<int64_t>(i)));
  }
  return range.Finish(Value::kRange);
}

Value RaiseException(const Call& call) {
  call.sandbox.Fail("the template raised %s", Quoted(Str(call[0], call.sandbox).text()));
  return {};
}

// The local time. Python passes these directives to the C library as they are.
Value StrftimeNow(const Call& call) {
  constexpr std::string_view kDirectives = "%ABFHIMSTYabdejmpy";
  const std::time_t now = std::time(nullptr);
  std::tm local = {};
  localtime_r(&now, &local);
  std::string_view rest = call.String(0);
  if (rest.find('\0') != std::string_view::npos) call.sandbox.Refuse("a NUL in `strftime_now`");
  Builder<Text> text(call.sandbox);
  for (size_t start = rest.find('%'); start != std::string_view::npos; start = rest.find('%')) {
    const std::string directive(rest.substr(start, rest.substr(start).starts_with("%-") ? 3 : 2));
    if (directive.size() < 2 || kDirectives.find(directive.back()) == std::string_view::npos) {
      call.sandbox.Refuse("%s in `strftime_now`", Quoted(directive));
    }
    if (!call.sandbox.Step(10)) return {};
    std::array<char, 64> field = {};
    text->Append(rest.substr(0, start));
    text->Append(
        {field.data(), std::strftime(field.data(), field.size(), directive.c_str(), &local)});
    rest.remove_prefix(start + directive.size());
  }
  text->Append(rest);
  return text.Finish(Value::kString);
}

// Jinja2 has these, so a template must find that they are defined.
Value RefuseGlobal(const Call& call) {
  call.sandbox.Refuse("the function `%s`", call.subject.name());
  return {};
}

}  // namespace

const Builtins& Globals() {
  static const auto* const table = new Builtins{
      {.name = "dict", .function = MakeMapping<Value::kDict>, .variadic = true},
      {.name = "namespace", .function = MakeMapping<Value::kNamespace>, .variadic = true},
      {"raise_exception", RaiseException, {{"message"}}},
      {.name = "range", .function = MakeRange, .variadic = true},
      {"strftime_now", StrftimeNow, {{"format"}}},
      {.name = "cycler", .function = RefuseGlobal, .variadic = true},
      {.name = "joiner", .function = RefuseGlobal, .variadic = true},
      {.name = "lipsum", .function = RefuseGlobal, .variadic = true},
  };
  return *table;
}

}  // namespace lockstep::jinja
