// Typed access to the values in a tokenizer's JSON files.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "loaders/tokenizer/spec.h"

namespace lockstep {

inline bool IsTokenId(const nlohmann::json& value) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= kMaxTokenId;
}

// A value with its place in the file, for messages. An absent member reads as null.
class JsonField {
 public:
  JsonField(const nlohmann::json& value, std::string name)
      : value_(&value), name_(std::move(name)) {}

  const nlohmann::json& value() const { return *value_; }
  const std::string& name() const { return name_; }
  bool is_null() const { return value_->is_null(); }

  JsonField operator[](const char* key) const {
    return {Find(key), name_.empty() ? key : absl::StrCat(name_, ".", key)};
  }
  // For a key that comes from the file.
  JsonField Entry(const std::string& key) const {
    return {Find(key), absl::StrCat(name_, "[", Quoted(key), "]")};
  }
  JsonField Item(size_t index) const {
    return {(*value_)[index], absl::StrCat(name_, "[", index, "]")};
  }

  absl::StatusOr<std::vector<JsonField>> Items() const {
    if (!value_->is_array()) return Expected("a list");
    std::vector<JsonField> items;
    items.reserve(value_->size());
    for (size_t i = 0; i < value_->size(); ++i) items.push_back(Item(i));
    return items;
  }
  absl::StatusOr<std::string> String() const {
    if (!value_->is_string()) return Expected("a string");
    return value_->get<std::string>();
  }
  absl::StatusOr<bool> Bool() const {
    if (!value_->is_boolean()) return Expected("true or false");
    return value_->get<bool>();
  }
  absl::StatusOr<bool> BoolOr(bool absent) const { return is_null() ? absent : Bool(); }
  absl::StatusOr<int32_t> TokenId() const {
    if (!IsTokenId(*value_)) return Expected(absl::StrCat("an id from 0 to ", kMaxTokenId));
    return value_->get<int32_t>();
  }

  absl::Status Expected(std::string_view what) const {
    return Invalid("%s is %s, expected %s", name_, Shown(), what);
  }
  absl::Status Unsupported(std::string_view supported) const {
    return Invalid("%s is %s, which is not supported; only %s", name_, Shown(), supported);
  }

 private:
  const nlohmann::json& Find(const std::string& key) const {
    static const nlohmann::json kAbsent;
    const auto member = value_->find(key);
    return member == value_->end() ? kAbsent : *member;
  }

  std::string Shown() const {
    if (value_->is_null()) return "missing or null";
    if (value_->is_string()) return Quoted(value_->get_ref<const std::string&>());
    if (value_->is_structured()) return value_->is_array() ? "a list" : "an object";
    return value_->dump();
  }

  const nlohmann::json* value_;
  std::string name_;
};

}  // namespace lockstep
