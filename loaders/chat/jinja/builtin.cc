#include "loaders/chat/jinja/builtin.h"

#include <algorithm>

#include "base/status.h"

namespace lockstep::jinja {

std::string_view Call::String(size_t index) const {
  if (!(*this)[index].is_string()) FailType((*this)[index], "a string", sandbox);
  return (*this)[index].text();
}

int64_t Call::Integer(size_t index) const {
  if ((*this)[index].is(Value::kBigInt)) sandbox.Refuse("an argument beyond 64 bits");
  if (!(*this)[index].is_integer()) FailType((*this)[index], "an integer", sandbox);
  return (*this)[index].integer();
}

Value Builtin::Invoke(const Value& subject, Arguments arguments, Sandbox& sandbox) const {
  if (!variadic) {
    if (arguments.positional.size() > parameters.size()) {
      sandbox.Refuse("`%s` with %d arguments", name, arguments.positional.size());
    }
    for (size_t i = arguments.positional.size(); i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      const auto given = std::ranges::find_if(arguments.named, [&](const auto& argument) {
        return !parameter.name.empty() && argument.first.text() == parameter.name;
      });
      if (given != arguments.named.end()) {
        arguments.positional.push_back(std::move(given->second));
        arguments.named.erase(given);
      } else if (parameter.otherwise) {
        arguments.positional.push_back(*parameter.otherwise);
      } else {
        sandbox.Fail("`%s` lacks its argument %d", name, i + 1);
      }
    }
    if (!arguments.named.empty()) {
      sandbox.Refuse("`%s` with the argument %s", name,
                     Quoted(arguments.named.front().first.text()));
    }
  }
  if (!sandbox.Step(2)) return {};
  return function({subject, arguments, sandbox});
}

const Builtin* FindBuiltin(const Builtins& table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found != table.end() ? &*found : nullptr;
}

const Builtin* FindFilter(std::string_view name) {
  const Builtin* filter = FindBuiltin(ValueFilters(), name);
  return filter != nullptr ? filter : FindBuiltin(SequenceFilters(), name);
}

Value CallMethod(const Value& subject, std::string_view name, Arguments arguments,
                 Sandbox& sandbox) {
  const Builtin* method = nullptr;
  if (subject.is_string()) method = FindBuiltin(StringMethods(), name);
  if (subject.is(Value::kDict)) method = FindBuiltin(DictMethods(), name);
  if (method != nullptr) return method->Invoke(subject, std::move(arguments), sandbox);
  sandbox.Refuse("the method `%s` of a %s", name, subject.type_name());
  return {};
}

}  // namespace lockstep::jinja
