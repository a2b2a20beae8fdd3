#include "loaders/chat/jinja/loop.h"

#include <utility>

namespace lockstep::jinja {

Loop::Loop(Value source, Filter filter, Sandbox& sandbox)
    : Object(&sandbox),
      source_(std::move(source)),
      filter_(std::move(filter)),
      accepted_(sandbox) {}

std::optional<Value> Loop::Advance() {
  if (!sandbox().Step() || !Reach(taken_)) return std::nullopt;
  return known()[taken_++];
}

Value Loop::Attribute(const Value& name) {
  const std::string_view word = name.text();
  const auto index = static_cast<int64_t>(taken_);
  if (word == "index0") return Value::Int(index - 1);
  if (word == "index") return Value::Int(index);
  if (word == "first") return Value::Bool(index == 1);
  if (word == "last") return Value::Bool(!Reach(taken_));
  if (word == "length") return Value::Int(Length());
  if (word == "revindex0") return Value::Int(Length() - index);
  if (word == "revindex") return Value::Int(Length() - index + 1);
  if (word == "previtem" && index > 1) return known()[taken_ - 2];
  if (word == "nextitem" && Reach(taken_)) return known()[taken_];
  if (word == "cycle" || word == "changed" || word == "depth" || word == "depth0") {
    sandbox().Refuse("loop.%s", word);
  }
  return Value::Undefined(name);
}

int64_t Loop::Length() {
  Reach(source_.items().size());
  return std::ssize(known());
}

bool Loop::Reach(size_t place) {
  while (filter_ && known().size() <= place && examined_ < source_.items().size() &&
         sandbox().Step()) {
    if (std::optional<Value> item = filter_(source_.items()[examined_++])) {
      accepted_.Add(*std::move(item));
    }
  }
  return place < known().size();
}

}  // namespace lockstep::jinja
