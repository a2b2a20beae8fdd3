#include "loaders/chat/jinja/lookup.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/status.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/loop.h"
#include "loaders/utf8.h"

namespace lockstep::jinja {
namespace {

// Python's public attributes of each type. Those that the library lacks are listed too, because a
// template can see that they are defined.
constexpr std::string_view kDictMethods[] = {"copy", "fromkeys", "get", "items", "keys", "values"};
constexpr std::string_view kDictMutators[] = {"clear", "pop", "popitem", "setdefault", "update"};
constexpr std::string_view kTupleMethods[] = {"count", "index"};
constexpr std::string_view kStringMethods[] = {
    "capitalize",   "casefold",    "center",    "count",      "encode",       "endswith",
    "expandtabs",   "find",        "format",    "format_map", "index",        "isalnum",
    "isalpha",      "isascii",     "isdecimal", "isdigit",    "isidentifier", "islower",
    "isnumeric",    "isprintable", "isspace",   "istitle",    "isupper",      "join",
    "ljust",        "lower",       "lstrip",    "maketrans",  "partition",    "removeprefix",
    "removesuffix", "replace",     "rfind",     "rindex",     "rjust",        "rpartition",
    "rsplit",       "rstrip",      "split",     "splitlines", "startswith",   "strip",
    "swapcase",     "title",       "translate", "upper",      "zfill"};
constexpr std::string_view kMarkupMethods[] = {"escape", "striptags", "unescape"};
constexpr std::string_view kNumberAttributes[] = {
    "as_integer_ratio", "bit_count", "bit_length", "conjugate", "denominator",
    "from_bytes",       "fromhex",   "hex",        "imag",      "is_integer",
    "numerator",        "real",      "to_bytes"};

bool IsAmong(std::span<const std::string_view> sorted, std::string_view name) {
  return std::ranges::binary_search(sorted, name);
}

bool HasMethod(const Value& value, std::string_view name) {
  if (value.is(Value::kDict)) return IsAmong(kDictMethods, name);
  if (value.is(Value::kMarkup) && IsAmong(kMarkupMethods, name)) return true;
  if (value.is_string()) return IsAmong(kStringMethods, name);
  if (value.is(Value::kList) && name == "copy") return true;
  return value.is_indexed() && IsAmong(kTupleMethods, name);
}

// Python's getattr, or nothing if that raises AttributeError. The sandbox hides what is private
// and what changes a container.
std::optional<Value> FindAttribute(const Value& value, const Value& name, Sandbox& sandbox) {
  const std::string_view word = name.text();
  if (HasMethod(value, word)) return name.As(Value::kMethod);
  if (value.is(Value::kDict) && IsAmong(kDictMutators, word)) return Value::Undefined(name);
  if (value.is(Value::kLoop)) return value.object<Loop>().Attribute(name);
  if (value.is(Value::kNamespace) && !word.starts_with('_')) {
    if (const Value* found = value.object<Dict>().Find(name)) return *found;
  }
  const bool unknown = value.is(Value::kRange) || value.is(Value::kView) ||
                       value.is(Value::kGenerator) || value.is(Value::kMacro) ||
                       value.is(Value::kFunction);
  if (unknown || (value.is_number() && IsAmong(kNumberAttributes, word))) {
    sandbox.Refuse("the attribute %s of a %s", Quoted(word), value.type_name());
  }
  return std::nullopt;
}

// Finds a string's characters by number. It is quick for one that is near the last, or an end.
class CharacterCursor {
 public:
  CharacterCursor(const Value& string, Sandbox& sandbox)
      : text_(string.text()), characters_(string.characters()), sandbox_(sandbox) {}

  // The characters from `first` up to `end`.
  std::string_view Range(int64_t first, int64_t end) {
    const size_t start = Seek(first);
    return text_.substr(start, Seek(end) - start);
  }

 private:
  size_t Seek(int64_t index) {
    if (characters_ == std::ssize(text_)) return index;
    if (characters_ - index < std::abs(index - index_)) {
      index_ = characters_;
      offset_ = text_.size();
    }
    sandbox_.StepToScan(2 * std::abs(index - index_));
    for (; index_ < index; ++index_) offset_ += FirstUtf8Unit(text_.substr(offset_)).size;
    for (; index_ > index; --index_) offset_ -= LastUtf8Unit(text_.substr(0, offset_)).size;
    return offset_;
  }

  const std::string_view text_;
  const int64_t characters_;
  Sandbox& sandbox_;
  int64_t index_ = 0;
  size_t offset_ = 0;
};

int64_t SizeOf(const Value& sequence) {
  return sequence.is_string() ? sequence.characters() : std::ssize(sequence.items());
}

std::optional<Value> FindItem(const Value& value, const Value& key, Sandbox& sandbox) {
  if (value.is(Value::kDict)) {
    const Value* found = value.object<Dict>().Find(key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  if (value.is(Value::kFunction)) sandbox.Refuse("an item of a function");
  if (!key.is_integer() || !(value.is_string() || value.is_indexed())) return std::nullopt;
  const int64_t index = key.integer() + (key.integer() < 0 ? SizeOf(value) : 0);
  if (index < 0 || index >= SizeOf(value)) return std::nullopt;
  if (value.is_indexed()) return value.items()[index];
  return Value::String(CharacterCursor(value, sandbox).Range(index, index + 1), sandbox,
                       value.kind());
}

}  // namespace

Value GetAttribute(const Value& value, const Value& name, Sandbox& sandbox) {
  if (value.is(Value::kUndefined)) return FailType(value, "", sandbox);
  std::optional<Value> found = FindAttribute(value, name, sandbox);
  if (!found) found = FindItem(value, name, sandbox);
  return found ? *std::move(found) : Value::Undefined(name);
}

Value GetItem(const Value& value, const Value& key, Sandbox& sandbox) {
  if (value.is(Value::kUndefined)) return FailType(value, "", sandbox);
  std::optional<Value> found = FindItem(value, key, sandbox);
  if (!found && key.is_string()) found = FindAttribute(value, key, sandbox);
  return found ? *std::move(found) : Value::Undefined(key);
}

Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step,
               Sandbox& sandbox) {
  if (!value.is_string() && !value.is_indexed()) {
    return FailType(value, "a string or a list to slice", sandbox);
  }
  for (const Value* bound : {&start, &stop, &step}) {
    if (bound->is(Value::kBigInt)) sandbox.Refuse("slicing by an integer beyond 64 bits");
    if (!bound->is_integer() && !bound->is(Value::kNone)) {
      return FailType(*bound, "an integer in a slice", sandbox);
    }
  }
  const int64_t size = SizeOf(value);
  const int64_t stride = step.is_integer() ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
  if (stride == 0) {
    sandbox.Fail("a slice's step is zero");
    return {};
  }
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + size;
  const auto resolve = [&](const Value& bound, int64_t otherwise) {
    if (bound.is(Value::kNone)) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  const auto more = [&](int64_t i) { return (stride > 0 ? i < end : i > end) && sandbox.ok(); };

  if (value.is_indexed()) {
    Builder<List> list(sandbox);
    for (int64_t i = first; more(i); i += stride) list->Add(value.items()[i]);
    return list.Finish(value.kind());
  }
  CharacterCursor cursor(value, sandbox);
  if (stride == 1) {
    return Value::String(cursor.Range(first, std::max(first, end)), sandbox, value.kind());
  }
  Builder<Text> text(sandbox);
  for (int64_t i = first; more(i); i += stride) text->Append(cursor.Range(i, i + 1));
  return text.Finish(value.kind());
}

}  // namespace lockstep::jinja
