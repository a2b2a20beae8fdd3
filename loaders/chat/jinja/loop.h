// The `loop` variable of a for loop.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

class Loop final : public Object {
 public:
  // Returns what the loop should take for an item, or nothing to skip it.
  using Filter = std::function<std::optional<Value>(const Value&)>;

  // `source` is a result of Iterate, and `filter` may be null. As in Jinja2, the filter sees an
  // item only once the loop needs it, because its answer may depend on what the body has done.
  Loop(Value source, Filter filter, Sandbox& sandbox);

  // The next item, if there is one.
  std::optional<Value> Advance();

  Value Attribute(const Value& name);
  int64_t Length();

 private:
  // Whether there is an item at that place.
  bool Reach(size_t place);
  std::span<const Value> known() const { return filter_ ? accepted_.items() : source_.items(); }

  const Value source_;
  const Filter filter_;
  List accepted_;
  size_t examined_ = 0;  // items of the source that the filter has seen
  size_t taken_ = 0;     // items that Advance has returned
};

}  // namespace lockstep::jinja
