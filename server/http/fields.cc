#include "server/http/fields.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/status.h"
#include "loaders/json_syntax.h"
#include "server/http/errors.h"

namespace lockstep::http {
namespace {

template <typename T>
constexpr size_t kMostEntries = std::is_arithmetic_v<T> ? SIZE_MAX : kMaxListEntries;

template <typename T, typename Number>
std::optional<T> FromNumber(Number number) {
  if constexpr (std::is_same_v<T, float>) {
    return static_cast<float>(number);
  } else if constexpr (std::is_same_v<Number, double>) {  // A config file may make 512.0 of 512.
    if (number != std::trunc(number) || std::abs(number) > 0x1p53) return std::nullopt;
    return FromNumber<T>(static_cast<int64_t>(number));
  } else {
    if (!std::in_range<T>(number) && std::is_signed_v<T>) return std::nullopt;
    return static_cast<T>(number);
  }
}

bool IsOff(const Input& value) {
  if (value.is_boolean()) return !value.boolean();
  if (value.is_number()) return As<int32_t>(value) == 0;
  if (value.is_string()) return value.text() == R"("")";
  return std::all_of(value.begin(), value.end(), [](const Input& item) {
    return item.is_null() || (item.is_boolean() && !item.boolean());
  });
}

// `small` is a value of a few bytes, so a long text is not worth a tree.
bool Spells(const Input& given, const nlohmann::json& small) {
  constexpr size_t kLongest = 4096;
  return given.text().size() <= kLongest && nlohmann::json::parse(given.text()) == small;
}

template <typename T>
std::string Expected() {
  if constexpr (std::is_same_v<T, bool>) {
    return "true or false";
  } else if constexpr (std::is_integral_v<T>) {
    return absl::StrCat("an integer of ", 8 * sizeof(T), " bits");
  } else if constexpr (std::is_same_v<T, float>) {
    return "a number";
  } else if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, Input>) {
    return "a string";
  } else if constexpr (kMostEntries<typename T::value_type> == SIZE_MAX) {
    return "a list, each " + Expected<typename T::value_type>();
  } else {
    return absl::StrCat("a list, each ", Expected<typename T::value_type>(), ", with up to ",
                        kMaxListEntries, " entries");
  }
}

}  // namespace

template <typename T>
std::optional<T> As(const Input& value) {
  if constexpr (std::is_same_v<T, Input>) {
    return value;
  } else if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean() ? std::optional(value.boolean()) : std::nullopt;
  } else if constexpr (std::is_arithmetic_v<T>) {
    if (!value.is_number()) return std::nullopt;
    return std::visit([](auto number) { return FromNumber<T>(number); }, value.number());
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string() ? std::optional(value.string()) : std::nullopt;
  } else {
    if (!value.is_array()) return std::nullopt;
    const size_t size = value.size();
    if (size > kMostEntries<typename T::value_type>) return std::nullopt;
    T list;
    list.reserve(size);
    for (const Input item : value) {
      auto converted = As<typename T::value_type>(item);
      if (!converted) return std::nullopt;
      list.push_back(*std::move(converted));
    }
    return list;
  }
}

struct Fields::Object {
  struct Member {
    Input value;
    bool asked = false;
  };

  std::string prefix;
  std::map<std::string, Member> members;
};

struct Fields::Body {
  std::string text;
  std::map<std::string, Object> objects;  // that have been opened, by their prefixes
  size_t members = 0;                     // of them all
  absl::Status error;
};

Fields::Fields() : Fields(std::make_shared<Body>(), "", Input()) {}

absl::StatusOr<Fields> Fields::Parse(std::string text) {
  const auto body = std::make_shared<Body>(Body{.text = std::move(text)});
  LS_ASSIGN_OR_RETURN(const std::string_view object, CheckJsonObject(body->text));
  Fields fields(body, "", Input(object));
  LS_RETURN_IF_ERROR(body->error);
  return fields;
}

Fields::Fields(std::shared_ptr<Body> body, const std::string& prefix, Input object)
    : body_(std::move(body)), object_(&body_->objects[prefix]) {
  object_->prefix = prefix;
  size_t count = 0;
  for (auto item = object.begin(); item != object.end() && body_->error.ok(); ++item) {
    std::string key = (*item).string();
    const Input value = *++item;
    const auto& [name, member] =
        *object_->members.try_emplace(std::move(key), Object::Member{value}).first;
    if (member.value.text() != value.text()) {  // Readers disagree on which one counts.
      body_->error =
          Invalid("key %s is given twice with different values; keep one", Quoted(prefix + name));
    } else if (++count > kMaxFields) {
      body_->error = Invalid("an object passes the limit of %d fields at %s", kMaxFields,
                             Quoted(prefix + name));
    } else if (++body_->members > kMaxListEntries) {
      body_->error = Invalid("the body passes the limit of %d fields", kMaxListEntries);
    }
  }
}

bool Fields::Has(const std::string& key) const { return object_->members.contains(key); }

const Input* Fields::Find(const std::string& key) const {
  const auto found = object_->members.find(key);
  if (found == object_->members.end() || found->second.value.is_null()) return nullptr;
  found->second.asked = true;
  return &found->second.value;
}

template <typename T>
std::optional<T> Fields::Get(const std::string& key) const {
  const Input* value = Find(key);
  if (value == nullptr) return std::nullopt;
  std::optional<T> converted = As<T>(*value);
  if (!converted) Refuse(key, "expected " + Expected<T>());
  return converted;
}

const Input* Fields::FindList(const std::string& key, size_t count) const {
  const Input* value = Find(key);
  if (value == nullptr || !value->is_array()) return nullptr;
  if (value->size() == count) return value;
  Refuse(key, absl::StrFormat("the list has %d entries; expected one for each of the %d prompts",
                              value->size(), count));
  return nullptr;
}

template <typename T>
std::vector<T> Fields::Each(const std::string& key, size_t count, T fallback) const {
  const Input* list = FindList(key, count);
  if (list == nullptr) return {Get(key, std::move(fallback))};
  std::vector<T> values;
  for (const Input item : *list) {
    const std::optional<T> value = item.is_null() ? std::optional(fallback) : As<T>(item);
    if (!value) Refuse(key, "expected for each prompt " + Expected<T>());
    values.push_back(value.value_or(fallback));
  }
  return values;
}

std::vector<Fields> Fields::Sections(const std::string& key, size_t count) const {
  const Input* list = FindList(key, count);
  if (list == nullptr) return {Section(key)};
  std::vector<Fields> sections;
  for (const Input item : *list) {
    if (!item.is_object()) Refuse(key, "expected an object for each prompt");
    sections.push_back({body_, absl::StrCat(Path(key), "[", sections.size(), "]."),
                        item.is_object() ? item : Input()});
  }
  return sections;
}

std::vector<std::string> Fields::KnownKeys() const {
  std::vector<std::string> keys;
  for (const auto& [key, member] : object_->members) {
    if (member.asked) keys.push_back(key);
  }
  return keys;
}

std::string Fields::Path(const std::string& key) const { return object_->prefix + key; }

Fields Fields::Section(const std::string& key) const {
  const Input* value = Find(key);
  if (value != nullptr && !value->is_object()) Refuse(key, "expected an object");
  return {body_, Path(key) + ".", value != nullptr && value->is_object() ? *value : Input()};
}

void Fields::Ignore(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) Find(key);
}

void Fields::OnlyOff(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) {
    const Input* value = Find(key);
    if (value != nullptr && !IsOff(*value)) Refuse(key, "it is not implemented; leave it out");
  }
}

void Fields::Only(const std::string& key, const nlohmann::json& value) const {
  if (const Input* given = Find(key); given != nullptr && !Spells(*given, value)) {
    Refuse(key, "only " + value.dump() + " is implemented");
  }
}

void Fields::Refuse(const std::string& key, const std::string& problem) const {
  body_->error.Update(AboutField(Path(key), Invalid("%s: %s", Path(key), problem)));
}

absl::Status Fields::status() const {
  LS_RETURN_IF_ERROR(body_->error);
  for (const auto& [prefix, object] : body_->objects) {
    for (const auto& [key, member] : object.members) {
      if (member.value.is_null() || member.asked) continue;
      return AboutField(prefix + key, Invalid("%s is not a field that this server implements",
                                              Quoted(prefix + key)));
    }
  }
  return absl::OkStatus();
}

template std::vector<bool> Fields::Each(const std::string&, size_t, bool) const;
template std::vector<int32_t> Fields::Each(const std::string&, size_t, int32_t) const;
template std::vector<std::string> Fields::Each(const std::string&, size_t, std::string) const;
template std::optional<float> As(const Input&);
template std::optional<std::vector<int32_t>> As(const Input&);
template std::optional<std::vector<std::string>> As(const Input&);
template std::optional<bool> Fields::Get(const std::string&) const;
template std::optional<int32_t> Fields::Get(const std::string&) const;
template std::optional<int64_t> Fields::Get(const std::string&) const;
template std::optional<uint64_t> Fields::Get(const std::string&) const;
template std::optional<float> Fields::Get(const std::string&) const;
template std::optional<std::string> Fields::Get(const std::string&) const;
template std::optional<Input> Fields::Get(const std::string&) const;
template std::optional<std::vector<int32_t>> Fields::Get(const std::string&) const;
template std::optional<std::vector<std::string>> Fields::Get(const std::string&) const;
template std::optional<std::vector<std::vector<int64_t>>> Fields::Get(const std::string&) const;

}  // namespace lockstep::http
