// The objects behind strings, lists and dicts. Each is filled, and then wrapped in a Value.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

class Text final : public Object {
 public:
  explicit Text(Sandbox& sandbox) : Object(&sandbox) {}
  explicit Text(std::string constant);

  // `piece` must be valid UTF-8. Returns whether the sandbox is still ok.
  bool Append(std::string_view piece);
  bool Append(const Value& string);

  const std::string& bytes() const { return bytes_; }
  int64_t characters() const { return characters_; }

 private:
  bool Append(std::string_view piece, int64_t characters);

  std::string bytes_;
  int64_t characters_ = 0;
};

class List final : public Object {
 public:
  explicit List(Sandbox& sandbox) : Object(&sandbox) { depth_ = 1; }

  // Returns whether the sandbox is still ok.
  bool Add(Value item);

  std::span<const Value> items() const { return items_; }

  // For a generator, whose items can be taken only once. Returns whether they were still there.
  bool Consume() { return !std::exchange(consumed_, true); }

 private:
  std::vector<Value> items_;
  bool consumed_ = false;
};

// Keeps its keys in the order of their first insertion. A key is a string, a number or None.
class Dict final : public Object {
 public:
  explicit Dict(Sandbox& sandbox) : Object(&sandbox) { depth_ = 1; }

  // Returns whether the sandbox is still ok.
  bool Set(const Value& key, Value value);
  // Null if there is no such key.
  const Value* Find(const Value& key) const;

  std::span<const std::pair<Value, Value>> entries() const { return entries_; }

 private:
  static constexpr size_t kMostWithoutIndex = 8;

  size_t PlaceOf(const Value& key) const;

  std::vector<std::pair<Value, Value>> entries_;
  absl::flat_hash_map<std::string_view, size_t> index_;  // of the keys that are strings
};

// Makes a Text, a List or a Dict, and gives access to it until it becomes a value.
template <typename T>
class Builder {
 public:
  explicit Builder(Sandbox& sandbox) : object_(std::make_shared<T>(sandbox)) {}

  T& operator*() const { return *object_; }
  T* operator->() const { return object_.get(); }
  Value Finish(Value::Kind kind) { return {kind, std::move(object_)}; }

 private:
  std::shared_ptr<T> object_;
};

Value MakeList(std::span<const Value> items, Sandbox& sandbox, Value::Kind kind = Value::kList);

// What a for loop over `value` goes through, as one of the kinds that have items().
Value Iterate(const Value& value, Sandbox& sandbox);

// A dict's (key, value) tuples, as a `kind` that has items().
Value Pairs(const Value& dict, Value::Kind kind, Sandbox& sandbox);

// Fails unless Python can hash `value`.
bool CheckHashable(const Value& value, Sandbox& sandbox);

}  // namespace lockstep::jinja
