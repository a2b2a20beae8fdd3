// The methods of Python's dict that leave it as it is.

#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/containers.h"

namespace lockstep::jinja {
namespace {

Value DictGet(const Call& call) {
  if (!CheckHashable(call[0], call.sandbox)) return {};
  const Value* found = call.subject.object<Dict>().Find(call[0]);
  return found != nullptr ? *found : call[1];
}

Value DictItems(const Call& call) { return Pairs(call.subject, Value::kView, call.sandbox); }

Value DictKeys(const Call& call) { return Iterate(call.subject, call.sandbox).As(Value::kView); }

Value DictValues(const Call& call) {
  Builder<List> values(call.sandbox);
  for (const auto& entry : call.subject.entries()) values->Add(entry.second);
  return values.Finish(Value::kView);
}

}  // namespace

const Builtins& DictMethods() {
  static const auto* const table = new Builtins{
      {"get", DictGet, {{""}, {"", Value::None()}}},
      {"items", DictItems},
      {"keys", DictKeys},
      {"values", DictValues},
  };
  return *table;
}

}  // namespace lockstep::jinja
