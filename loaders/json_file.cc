#include "loaders/json_file.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "loaders/input_file.h"

namespace lockstep {
namespace {

using nlohmann::json;

// Builds the value as the library would, but sees repeated keys.
class StrictBuilder final : public json::json_sax_t {
 public:
  absl::StatusOr<json> Build(std::string_view text) && {
    if (!json::sax_parse(text, this)) return error_;
    return std::move(root_);
  }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(number_integer_t value) override { return Add(value); }
  bool number_unsigned(number_unsigned_t value) override { return Add(value); }
  bool number_float(number_float_t value, const string_t&) override { return Add(value); }
  bool string(string_t& value) override { return Add(value); }
  bool binary(binary_t&) override { return Fail(Invalid("binary data")); }
  bool start_object(size_t) override { return Begin(json::value_t::object); }
  bool start_array(size_t) override { return Begin(json::value_t::array); }
  bool end_object() override { return End(); }
  bool end_array() override { return End(); }

  bool key(string_t& name) override {
    open_.back().key = name;
    return true;
  }

  // The syntax has been checked already.
  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    return Fail(absl::InternalError(Quoted(error.what())));
  }

 private:
  struct Container {
    json value;
    std::string key;  // of the member being read
  };

  bool Fail(absl::Status error) {
    error_ = std::move(error);
    return false;
  }

  bool Begin(json::value_t type) {
    open_.push_back({.value = json(type)});
    return true;
  }

  bool End() {
    json value = std::move(open_.back().value);
    open_.pop_back();
    return Add(std::move(value));
  }

  bool Add(json value) {
    if (open_.empty()) {
      root_ = std::move(value);
      return true;
    }
    Container& parent = open_.back();
    if (parent.value.is_array()) {
      parent.value.push_back(std::move(value));
      return true;
    }
    const auto [member, is_new] = parent.value.get_ref<json::object_t&>().try_emplace(parent.key);
    if (!is_new && member->second != value) {
      return Fail(
          Invalid("key %s is given twice with different values; keep one", Quoted(parent.key)));
    }
    member->second = std::move(value);
    return true;
  }

  std::vector<Container> open_;
  json root_;
  absl::Status error_;
};

}  // namespace

absl::StatusOr<json> ParseJsonObject(std::string_view text) {
  LS_ASSIGN_OR_RETURN(const std::string_view object, CheckJsonObject(text));
  return StrictBuilder().Build(object);
}

absl::StatusOr<json> ReadJsonFile(const std::filesystem::path& path) {
  LS_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  if (file->size() > kMaxJsonBytes) {
    return Invalid("%s: %d bytes, over the limit of %d for a JSON file", file->shown_path(),
                   file->size(), kMaxJsonBytes);
  }
  LS_ASSIGN_OR_RETURN(const std::string text, file->ReadString(0, file->size()));
  absl::StatusOr<json> value = ParseJsonObject(text);
  if (!value.ok()) return WithContext(value.status(), file->shown_path());
  return value;
}

}  // namespace lockstep
