#include "loaders/chat/jinja/value.h"

#include <iterator>

#include "base/status.h"
#include "loaders/chat/jinja/containers.h"

namespace lockstep::jinja {

Object::~Object() {
  if (sandbox_ != nullptr) sandbox_->Release(bytes_);
}

bool Object::Grow(size_t bytes) {
  bytes_ += bytes;
  return sandbox_ == nullptr || sandbox_->Allocate(bytes);
}

Value Value::Bool(bool value) {
  Value made = Int(value ? 1 : 0);
  made.kind_ = kBool;
  return made;
}

Value Value::Int(int64_t value) {
  Value made(kInt, nullptr);
  made.number_.integer = value;
  return made;
}

Value Value::Float(double value) {
  Value made(kFloat, nullptr);
  made.number_.real = value;
  return made;
}

Value Value::String(std::string_view text, Sandbox& sandbox, Kind kind) {
  Builder<Text> made(sandbox);
  made->Append(text);
  return made.Finish(kind);
}

Value Value::Constant(std::string text) {
  return {kString, std::make_shared<Text>(std::move(text))};
}

const char* Value::type_name() const {
  static constexpr const char* kNames[] = {
      "Undefined", "NoneType",    "bool",  "int",      "int",       "float",     "str",
      "Markup",    "list",        "tuple", "range",    "dict view", "generator", "dict",
      "Namespace", "LoopContext", "Macro", "function", "method"};
  static_assert(std::size(kNames) == kMethod + 1);
  return kNames[kind_];
}

bool Value::IsTrue() const {
  if (is(kUndefined) || is(kNone)) return false;
  if (is_integer() || is(kFloat)) return real() != 0;
  if (is_string()) return !text().empty();
  if (is_indexed() || is(kView)) return !items().empty();
  return !is(kDict) || !entries().empty();
}

std::string_view Value::text() const {
  return is_string() ? object<Text>().bytes() : std::string_view("");
}

std::string_view Value::name() const {
  const bool named = is(kUndefined) || is(kBigInt) || is(kFunction) || is(kMethod);
  return named && object_ != nullptr ? object<Text>().bytes() : std::string_view("");
}

int64_t Value::characters() const { return is_string() ? object<Text>().characters() : 0; }

std::span<const Value> Value::items() const {
  if (kind_ < kList || kind_ > kGenerator) return {};
  return object<List>().items();
}

std::span<const std::pair<Value, Value>> Value::entries() const {
  if (!is(kDict)) return {};
  return object<Dict>().entries();
}

Value FailType(const Value& value, std::string_view expected, Sandbox& sandbox) {
  if (value.is(Value::kUndefined)) {
    sandbox.Fail("%s is undefined", value.name().empty() ? "a value" : Quoted(value.name()));
  } else {
    sandbox.Fail("expected %s, got a value of type %s", expected, value.type_name());
  }
  return {};
}

}  // namespace lockstep::jinja
