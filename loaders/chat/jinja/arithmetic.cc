#include "loaders/chat/jinja/arithmetic.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "absl/numeric/int128.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/format.h"

namespace lockstep::jinja {
namespace {

constexpr char kWideArithmetic[] = "arithmetic on integers beyond 64 bits";

bool CheckNumbers(const Value& left, const char* symbol, const Value& right, Sandbox& sandbox) {
  if (left.is(Value::kUndefined) || right.is(Value::kUndefined)) {
    FailType(left.is(Value::kUndefined) ? left : right, "", sandbox);
  } else if (!left.is_number() || !right.is_number()) {
    sandbox.Fail("%s does not take values of type %s and %s", symbol, left.type_name(),
                 right.type_name());
  } else if (left.is(Value::kBigInt) || right.is(Value::kBigInt)) {
    sandbox.Refuse(kWideArithmetic);
  }
  return sandbox.ok();
}

bool CheckDivision(const Value& left, const char* symbol, const Value& right, Sandbox& sandbox) {
  if (CheckNumbers(left, symbol, right, sandbox) && right.real() == 0) {
    sandbox.Fail("division by zero");
  }
  return sandbox.ok();
}

Value Narrow(absl::int128 result, Sandbox& sandbox) {
  using Range = std::numeric_limits<int64_t>;
  if (result < Range::min() || result > Range::max()) sandbox.Refuse(kWideArithmetic);
  return Value::Int(static_cast<int64_t>(result));
}

Value Finite(double result, Sandbox& sandbox) {
  if (std::isfinite(result)) return Value::Float(result);
  sandbox.Refuse("an infinite float");
  return {};
}

template <typename Operation>
Value Compute(const Value& left, const char* symbol, const Value& right, Operation operation,
              Sandbox& sandbox) {
  if (!CheckNumbers(left, symbol, right, sandbox)) return {};
  if (left.is_integer() && right.is_integer()) {
    return Narrow(operation(absl::int128(left.integer()), absl::int128(right.integer())), sandbox);
  }
  return Finite(operation(left.real(), right.real()), sandbox);
}

// The quotient, rounded down.
absl::int128 FloorQuotient(const Value& left, const char* symbol, const Value& right,
                           Sandbox& sandbox) {
  if (!CheckDivision(left, symbol, right, sandbox)) return 0;
  if (!left.is_integer() || !right.is_integer()) {
    sandbox.Refuse("%s on a float", symbol);
    return 0;
  }
  const absl::int128 a = left.integer(), b = right.integer();
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

bool IsRepeatable(const Value& value) {
  return value.is_string() || value.is(Value::kList) || value.is(Value::kTuple);
}

Value Repeat(const Value& sequence, int64_t times, Sandbox& sandbox) {
  if (!sequence.IsTrue()) return sequence;
  if (sequence.is_string()) {
    Builder<Text> text(sandbox);
    for (int64_t i = 0; i < times && sandbox.ok(); ++i) text->Append(sequence);
    return text.Finish(sequence.kind());
  }
  Builder<List> list(sandbox);
  for (int64_t i = 0; i < times && sandbox.ok(); ++i) {
    for (const Value& item : sequence.items()) list->Add(item);
  }
  return list.Finish(sequence.kind());
}

}  // namespace

Value Add(const Value& left, const Value& right, Sandbox& sandbox) {
  if (left.is_string() && right.is_string()) {
    const bool markup = left.is(Value::kMarkup) || right.is(Value::kMarkup);
    Builder<Text> text(sandbox);
    text->Append(markup ? Escape(left, sandbox) : left);
    text->Append(markup ? Escape(right, sandbox) : right);
    return text.Finish(markup ? Value::kMarkup : Value::kString);
  }
  if (left.kind() == right.kind() && IsRepeatable(left)) {
    Builder<List> list(sandbox);
    for (const Value& item : left.items()) list->Add(item);
    for (const Value& item : right.items()) list->Add(item);
    return list.Finish(left.kind());
  }
  return Compute(left, "+", right, [](auto a, auto b) { return a + b; }, sandbox);
}

Value Subtract(const Value& left, const Value& right, Sandbox& sandbox) {
  if (left.is(Value::kView) || right.is(Value::kView)) sandbox.Refuse("- on the view of a dict");
  return Compute(left, "-", right, [](auto a, auto b) { return a - b; }, sandbox);
}

Value Multiply(const Value& left, const Value& right, Sandbox& sandbox) {
  if (IsRepeatable(left) && right.is_integer()) return Repeat(left, right.integer(), sandbox);
  if (left.is_integer() && IsRepeatable(right)) return Repeat(right, left.integer(), sandbox);
  return Compute(left, "*", right, [](auto a, auto b) { return a * b; }, sandbox);
}

Value Divide(const Value& left, const Value& right, Sandbox& sandbox) {
  if (!CheckDivision(left, "/", right, sandbox)) return {};
  // Python divides two integers exactly, and rounds once.
  const auto rounds = [](const Value& integer) { return std::abs(integer.real()) >= 0x1p53; };
  if (left.is_integer() && right.is_integer() && (rounds(left) || rounds(right))) {
    sandbox.Refuse("/ on integers beyond 53 bits");
  }
  return Finite(left.real() / right.real(), sandbox);
}

Value FloorDivide(const Value& left, const Value& right, Sandbox& sandbox) {
  return Narrow(FloorQuotient(left, "//", right, sandbox), sandbox);
}

Value Modulo(const Value& left, const Value& right, Sandbox& sandbox) {
  if (left.is_string()) sandbox.Refuse("formatting a string with %%");
  const absl::int128 quotient = FloorQuotient(left, "%", right, sandbox);
  return Narrow(left.integer() - quotient * right.integer(), sandbox);
}

Value ApplySign(const Value& sign, const Value& number, Sandbox& sandbox) {
  if (!number.is_number()) return FailType(number, "a number after a sign", sandbox);
  return Multiply(sign, number, sandbox);
}

}  // namespace lockstep::jinja
