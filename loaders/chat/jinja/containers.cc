#include "loaders/chat/jinja/containers.h"

#include <algorithm>

#include "loaders/chat/jinja/compare.h"
#include "loaders/chat/jinja/unicode.h"

namespace lockstep::jinja {
namespace {

// Whether a container of that `depth` may take `item`, and if so how deep it then is.
bool Admit(const Value& item, int& depth, Sandbox& sandbox) {
  if (!item.is_storable()) {
    sandbox.Refuse("a %s inside a list, a dict or a namespace", item.type_name());
  } else if (item.depth() >= kMaxValueDepth) {
    sandbox.Fail("a value is nested deeper than the limit of %d levels", kMaxValueDepth);
  } else {
    depth = std::max(depth, item.depth() + 1);
  }
  return sandbox.Step();
}

}  // namespace

Text::Text(std::string constant)
    : Object(nullptr), bytes_(std::move(constant)), characters_(CountCharacters(bytes_)) {}

bool Text::Append(std::string_view piece) { return Append(piece, CountCharacters(piece)); }

bool Text::Append(const Value& string) { return Append(string.text(), string.characters()); }

bool Text::Append(std::string_view piece, int64_t characters) {
  if (!sandbox().StepToCopy(piece.size()) ||
      !sandbox().CheckTextSize(bytes_.size() + piece.size()) || !Grow(piece.size())) {
    return false;
  }
  bytes_ += piece;
  characters_ += characters;
  return true;
}

bool List::Add(Value item) {
  if (!Admit(item, depth_, sandbox()) || !Grow(sizeof(Value))) return false;
  items_.push_back(std::move(item));
  return true;
}

bool Dict::Set(const Value& key, Value value) {
  if (!key.is_string() && !key.is_number() && !key.is(Value::kNone)) {
    sandbox().Refuse("a key of type %s", key.type_name());
  }
  if (!Admit(value, depth_, sandbox())) return false;
  if (const size_t place = PlaceOf(key); place < entries_.size()) {
    entries_[place].second = std::move(value);
    return true;
  }
  if (!Grow(3 * sizeof(Value))) return false;
  entries_.emplace_back(key, std::move(value));
  if (entries_.size() <= kMostWithoutIndex) return true;
  const size_t indexed = entries_.size() == kMostWithoutIndex + 1 ? 0 : entries_.size() - 1;
  for (size_t i = indexed; i < entries_.size(); ++i) {
    if (entries_[i].first.is_string()) index_.emplace(entries_[i].first.text(), i);
  }
  return true;
}

const Value* Dict::Find(const Value& key) const {
  const size_t place = PlaceOf(key);
  return place < entries_.size() ? &entries_[place].second : nullptr;
}

size_t Dict::PlaceOf(const Value& key) const {
  if (key.is_string() && entries_.size() > kMostWithoutIndex) {
    sandbox().StepToCopy(key.text().size());
    const auto found = index_.find(key.text());
    return found != index_.end() ? found->second : entries_.size();
  }
  const auto matches = [&](const auto& entry) { return Equal(entry.first, key, sandbox()); };
  return std::ranges::find_if(entries_, matches) - entries_.begin();
}

Value MakeList(std::span<const Value> items, Sandbox& sandbox, Value::Kind kind) {
  Builder<List> list(sandbox);
  for (const Value& item : items) {
    if (!list->Add(item)) break;
  }
  return list.Finish(kind);
}

Value Iterate(const Value& value, Sandbox& sandbox) {
  if (value.is_indexed() || value.is(Value::kView)) return value;
  // Python computes a generator's items on demand, so what a second pass finds depends on how far
  // the first one went.
  if (value.is(Value::kGenerator)) {
    if (value.object<List>().Consume()) return value;
    sandbox.Refuse("a second pass over a filter's generator, which `| list` would allow,");
  } else if (value.is(Value::kLoop)) {
    sandbox.Refuse("a pass over `loop`");
  } else if (!value.is_string() && !value.is(Value::kDict) && !value.is(Value::kUndefined)) {
    FailType(value, "something to iterate over", sandbox);
  }
  Builder<List> list(sandbox);
  for (const auto& entry : value.entries()) {
    if (!list->Add(entry.first)) break;
  }
  for (std::string_view rest = value.text(); !rest.empty() && sandbox.ok();) {
    list->Add(Value::String(TakeCharacter(rest).bytes, sandbox));
  }
  return list.Finish(Value::kList);
}

Value Pairs(const Value& dict, Value::Kind kind, Sandbox& sandbox) {
  Builder<List> pairs(sandbox);
  for (const auto& [key, value] : dict.entries()) {
    const Value pair[] = {key, value};
    if (!pairs->Add(MakeList(pair, sandbox, Value::kTuple))) break;
  }
  return pairs.Finish(kind);
}

bool CheckHashable(const Value& value, Sandbox& sandbox) {
  if (value.is(Value::kList) || value.is(Value::kDict) || value.is(Value::kView)) {
    sandbox.Fail("a %s cannot be a key", value.type_name());
  } else if (value.is(Value::kTuple)) {
    for (const Value& item : value.items()) {
      if (!CheckHashable(item, sandbox)) break;
    }
  }
  return sandbox.Step();
}

}  // namespace lockstep::jinja
