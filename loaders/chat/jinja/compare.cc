#include "loaders/chat/jinja/compare.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

// Python compares an integer with a float exactly.
long double Exact(const Value& number) {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  if (number.is(Value::kFloat)) return number.real();
  return static_cast<long double>(number.integer());
}

bool EqualsBigInt(const Value& big, const Value& number, Sandbox& sandbox) {
  sandbox.StepToScan(big.name().size());
  if (number.is(Value::kFloat)) return big.name() == absl::StrFormat("%.0f", number.real());
  return big.name() == number.name();
}

bool EqualDicts(const Value& left, const Value& right, Sandbox& sandbox) {
  return left.entries().size() == right.entries().size() &&
         std::ranges::all_of(left.entries(), [&](const auto& entry) {
           const Value* other = right.object<Dict>().Find(entry.first);
           return other != nullptr && Equal(entry.second, *other, sandbox);
         });
}

}  // namespace

bool Equal(const Value& left, const Value& right, Sandbox& sandbox) {
  if (!sandbox.Step()) return false;
  if (left.is_string() && right.is_string()) {
    return left.text().size() == right.text().size() && sandbox.StepToCopy(left.text().size()) &&
           left.text() == right.text();
  }
  if (left.is_number() && right.is_number()) {
    if (left.is(Value::kBigInt)) return EqualsBigInt(left, right, sandbox);
    if (right.is(Value::kBigInt)) return EqualsBigInt(right, left, sandbox);
    return Exact(left) == Exact(right);
  }
  if (left.kind() != right.kind()) return false;
  if (left.is(Value::kUndefined) || left.is(Value::kNone)) return true;
  if (left.is(Value::kDict)) return EqualDicts(left, right, sandbox);
  if (left.is_indexed()) {
    return std::ranges::equal(left.items(), right.items(),
                              [&](const Value& a, const Value& b) { return Equal(a, b, sandbox); });
  }
  sandbox.Refuse("comparing two values of type %s", left.type_name());
  return false;
}

std::partial_ordering Order(const Value& left, const Value& right, Sandbox& sandbox) {
  if (!sandbox.Step()) return std::partial_ordering::unordered;
  if (left.is_string() && right.is_string()) {
    sandbox.StepToCopy(std::min(left.text().size(), right.text().size()));
    return left.text() <=> right.text();  // UTF-8 keeps the order of code points.
  }
  if (left.kind() == right.kind() && (left.is(Value::kList) || left.is(Value::kTuple))) {
    const auto [a, b] = std::ranges::mismatch(
        left.items(), right.items(),
        [&](const Value& one, const Value& other) { return Equal(one, other, sandbox); });
    if (a != left.items().end() && b != right.items().end()) return Order(*a, *b, sandbox);
    return left.items().size() <=> right.items().size();
  }
  if (left.is(Value::kBigInt) || right.is(Value::kBigInt)) {
    sandbox.Refuse("ordering an integer beyond 64 bits");
  } else if (left.is_number() && right.is_number()) {
    return Exact(left) <=> Exact(right);
  } else if (left.is(Value::kView) && right.is(Value::kView)) {
    sandbox.Refuse("ordering the views of dicts");
  } else if (left.is(Value::kUndefined) || right.is(Value::kUndefined)) {
    FailType(left.is(Value::kUndefined) ? left : right, "", sandbox);
  } else {
    sandbox.Fail("values of type %s and %s have no order", left.type_name(), right.type_name());
  }
  return std::partial_ordering::unordered;
}

bool Contains(const Value& container, const Value& item, Sandbox& sandbox) {
  if (container.is_string()) {
    if (!item.is_string()) FailType(item, "a string to look for in a string", sandbox);
    return sandbox.StepToScan(container.text().size()) &&
           FindText(container.text(), item.text()) != std::string_view::npos;
  }
  if (container.is(Value::kDict)) {
    return CheckHashable(item, sandbox) && container.object<Dict>().Find(item) != nullptr;
  }
  // Whether that is an error depends on which view it is.
  if (container.is(Value::kView) && (item.depth() > 0)) {
    sandbox.Refuse("looking for a %s in the view of a dict", item.type_name());
  }
  const Value all = Iterate(container, sandbox);
  return std::ranges::any_of(all.items(),
                             [&](const Value& other) { return Equal(other, item, sandbox); });
}

}  // namespace lockstep::jinja
