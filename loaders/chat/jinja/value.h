// The Python values that a template computes with. All are immutable but for a namespace, as in
// Jinja2's ImmutableSandboxedEnvironment.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "loaders/chat/jinja/sandbox.h"

namespace lockstep::jinja {

// What a value holds on the heap. It counts against its sandbox's memory for as long as it lives.
class Object {
 public:
  // The sandbox is null for a template's constants, which all renderings share.
  explicit Object(Sandbox* sandbox) : sandbox_(sandbox) { Grow(kOverheadBytes); }
  virtual ~Object();
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  int depth() const { return depth_; }

 protected:
  bool Grow(size_t bytes);
  Sandbox& sandbox() const { return *sandbox_; }

  int depth_ = 0;  // of the lists and dicts in it, itself included

 private:
  static constexpr size_t kOverheadBytes = 128;

  Sandbox* const sandbox_;
  size_t bytes_ = 0;
};

// Cheap to copy. The accessors of one kind give zero or nothing for the others.
class Value {
 public:
  enum Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kBigInt,  // beyond 64 bits, and kept as its digits
    kFloat,   // always finite
    kString,
    kMarkup,  // the result of `safe`: a string that escapes HTML in what is added to it
    kList,
    kTuple,
    kRange,
    kView,       // a dict's keys(), values() or items()
    kGenerator,  // the result of a filter such as `map`
    kDict,
    // No container may hold the rest. So values form no cycle, and no macro or loop is reachable
    // after its scope has ended.
    kNamespace,
    kLoop,
    kMacro,
    kFunction,  // a global function, of which it holds the name
    kMethod,    // one that has been looked up and not called, of which it holds the name
  };

  Value() = default;
  Value(Kind kind, std::shared_ptr<Object> object) : kind_(kind), object_(std::move(object)) {}

  // An error about it mentions `name`.
  static Value Undefined(const Value& name) {
    return name.is_string() ? name.As(kUndefined) : Value();
  }
  static Value None() { return {kNone, nullptr}; }
  static Value Bool(bool value);
  static Value Int(int64_t value);
  static Value Float(double value);
  // `text` must be valid UTF-8.
  static Value String(std::string_view text, Sandbox& sandbox, Kind kind = kString);
  static Value Constant(std::string text);

  // The same object as another kind that has that type of object.
  Value As(Kind kind) const { return {kind, object_}; }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integer() const { return is(kBool) || is(kInt); }
  bool is_number() const { return kind_ >= kBool && kind_ <= kFloat; }
  bool is_string() const { return is(kString) || is(kMarkup); }
  bool is_indexed() const { return kind_ >= kList && kind_ <= kRange; }
  bool is_storable() const { return kind_ < kNamespace; }
  const char* type_name() const;  // Python's

  bool IsTrue() const;
  int64_t integer() const { return is_integer() ? number_.integer : 0; }
  double real() const { return is(kFloat) ? number_.real : static_cast<double>(integer()); }
  std::string_view text() const;         // of a string
  std::string_view name() const;         // of an undefined value, a function or a method; or digits
  int64_t characters() const;            // of a string
  std::span<const Value> items() const;  // of the kinds from kList to kGenerator
  std::span<const std::pair<Value, Value>> entries() const;  // of a dict
  int depth() const { return object_ != nullptr ? object_->depth() : 0; }

  // `T` must be the type of this kind's object.
  template <typename T>
  T& object() const {
    return static_cast<T&>(*object_);
  }

 private:
  Kind kind_ = kUndefined;
  union {
    int64_t integer;
    double real;
  } number_ = {0};
  std::shared_ptr<Object> object_;
};

// For an operation that `value` does not support. An undefined value is named as the cause.
Value FailType(const Value& value, std::string_view expected, Sandbox& sandbox);

}  // namespace lockstep::jinja
