// Jinja's tests, as in `value is defined`. The comparison operators are tests too.

#include <compare>

#include "loaders/chat/jinja/arithmetic.h"
#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/compare.h"

namespace lockstep::jinja {
namespace {

template <Value::Kind... kKinds>
Value IsKind(const Call& call) {
  return Value::Bool((call.subject.is(kKinds) || ...));
}

template <bool kTruth>
Value IsBool(const Call& call) {
  return Value::Bool(call.subject.is(Value::kBool) && call.subject.IsTrue() == kTruth);
}

// In Python it has a length and takes an index, which an undefined value and a dict do too.
bool IsSequence(const Value& value) {
  return value.is_string() || value.is_indexed() || value.is(Value::kDict) ||
         value.is(Value::kUndefined);
}

Value IsIterable(const Call& call) {
  const Value& value = call.subject;
  return Value::Bool(IsSequence(value) || value.is(Value::kView) || value.is(Value::kGenerator) ||
                     value.is(Value::kLoop));
}

// Which other values are one object depends on Python's caches.
Value IsSameAs(const Call& call) {
  if (!call[0].is(Value::kBool) && !call[0].is(Value::kNone)) {
    call.sandbox.Refuse("`sameas` with anything but true, false or none");
  }
  return Value::Bool(call.subject.kind() == call[0].kind() &&
                     call.subject.IsTrue() == call[0].IsTrue());
}

Value HasRemainder(const Call& call, const Value& divisor, int remainder) {
  return Value::Bool(Modulo(call.subject, divisor, call.sandbox).integer() == remainder);
}

template <bool kEqual>
Value IsEqual(const Call& call) {
  return Value::Bool(Equal(call.subject, call[0], call.sandbox) == kEqual);
}

template <bool kLess, bool kEqual, bool kGreater>
Value IsOrdered(const Call& call) {
  const std::partial_ordering order = Order(call.subject, call[0], call.sandbox);
  return Value::Bool(std::is_lt(order) ? kLess : std::is_gt(order) ? kGreater : kEqual);
}

Value IsIn(const Call& call) { return Value::Bool(Contains(call[0], call.subject, call.sandbox)); }

Builtins MakeTests() {
  Builtins tests = {
      {"boolean", IsKind<Value::kBool>},
      {"defined",
       [](const Call& call) { return Value::Bool(!call.subject.is(Value::kUndefined)); }},
      {"divisibleby", [](const Call& call) { return HasRemainder(call, call[0], 0); }, {{"num"}}},
      {"even", [](const Call& call) { return HasRemainder(call, Value::Int(2), 0); }},
      {"false", IsBool<false>},
      {"float", IsKind<Value::kFloat>},
      {"in", IsIn, {{"seq"}}},
      {"integer", IsKind<Value::kInt, Value::kBigInt>},
      {"iterable", IsIterable},
      {"mapping", IsKind<Value::kDict>},
      {"none", IsKind<Value::kNone>},
      {"number", [](const Call& call) { return Value::Bool(call.subject.is_number()); }},
      {"odd", [](const Call& call) { return HasRemainder(call, Value::Int(2), 1); }},
      {"sameas", IsSameAs, {{"other"}}},
      {"sequence", [](const Call& call) { return Value::Bool(IsSequence(call.subject)); }},
      {"string", IsKind<Value::kString, Value::kMarkup>},
      {"true", IsBool<true>},
      {"undefined", IsKind<Value::kUndefined>},
  };
  const auto compare = [&](Value (*test)(const Call&), std::initializer_list<const char*> names) {
    for (const char* name : names) tests.push_back({name, test, {{""}}});
  };
  compare(IsEqual<true>, {"==", "eq", "equalto"});
  compare(IsEqual<false>, {"!=", "ne"});
  compare(IsOrdered<true, false, false>, {"<", "lt", "lessthan"});
  compare(IsOrdered<true, true, false>, {"<=", "le"});
  compare(IsOrdered<false, false, true>, {">", "gt", "greaterthan"});
  compare(IsOrdered<false, true, true>, {">=", "ge"});
  return tests;
}

}  // namespace

const Builtins& Tests() {
  static const auto* const table = new Builtins(MakeTests());
  return *table;
}

}  // namespace lockstep::jinja
