#pragma once

#include <initializer_list>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/http/input.h"

namespace lockstep::http {

// Of an object, and of a list of strings or lists, or of all objects together. One of those takes
// more memory than its text.
inline constexpr size_t kMaxFields = 1024;
inline constexpr size_t kMaxListEntries = 1 << 18;

// Typed access to a request's JSON object. A getter never fails: it records the first error, so
// that a route reads as a list of assignments. null counts as absent. A field that nobody asks for
// is an error too, since ignoring it might change the samples. Copies and sections share the
// errors.
class Fields {
 public:
  // An empty object.
  Fields();
  static absl::StatusOr<Fields> Parse(std::string text);

  // T is bool, int32_t, int64_t, uint64_t (where negative numbers wrap), float, std::string, Input,
  // or a vector of int32_t, of std::string or of vectors of int64_t. An Input is valid for as long
  // as these fields are.
  template <typename T>
  std::optional<T> Get(const std::string& key) const;
  template <typename T>
  T Get(const std::string& key, T fallback) const {
    return Get<T>(key).value_or(std::move(fallback));
  }
  template <typename T>
  T Require(const std::string& key) const {
    if (Find(key) == nullptr) Refuse(key, "it is required");
    return Get<T>(key, T());
  }
  // For a batch of `count` prompts: one value for them all, or a list with one for each.
  template <typename T>
  std::vector<T> Each(const std::string& key, size_t count, T fallback) const;
  // Even if it is null.
  bool Has(const std::string& key) const;
  // The object under `key`, which is empty if the key is absent.
  Fields Section(const std::string& key) const;
  // As Each, for objects.
  std::vector<Fields> Sections(const std::string& key, size_t count) const;
  // Those that have been asked for.
  std::vector<std::string> KnownKeys() const;
  // With the keys of the objects around it, as errors spell it.
  std::string Path(const std::string& key) const;

  // These cannot change a result.
  void Ignore(std::initializer_list<const char*> keys) const;
  // These are not implemented, and may only be off: false, 0, empty, or a list of false and null.
  void OnlyOff(std::initializer_list<const char*> keys) const;
  void Only(const std::string& key, const nlohmann::json& value) const;
  void Refuse(const std::string& key, const std::string& problem) const;

  // Call it when every field has been asked for.
  absl::Status status() const;

 private:
  struct Body;
  struct Object;

  Fields(std::shared_ptr<Body> body, const std::string& prefix, Input object);
  const Input* Find(const std::string& key) const;
  // The list under `key`, if it is one with an item for each prompt.
  const Input* FindList(const std::string& key, size_t count) const;

  std::shared_ptr<Body> body_;
  Object* object_;
};

// Nothing if the value is of another type, out of range, or too long a list.
template <typename T>
std::optional<T> As(const Input& value);

}  // namespace lockstep::http
