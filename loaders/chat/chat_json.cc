#include "loaders/chat/chat_json.h"

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "loaders/json_syntax.h"

namespace lockstep {
namespace {

using nlohmann::ordered_json;

// A value takes up to 30 times the bytes of its text.
constexpr int kMaxChatJsonValues = 1'000'000;

class OrderedBuilder final : public ordered_json::json_sax_t {
 public:
  absl::StatusOr<ordered_json> Build(std::string_view text) && {
    open_.emplace_back();
    if (!ordered_json::sax_parse(text, this)) return error_;
    return std::move(open_.front().values.front());
  }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(number_integer_t value) override { return Add(value); }
  bool number_unsigned(number_unsigned_t value) override { return Add(value); }
  bool string(string_t& value) override { return Add(std::move(value)); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return Begin(); }
  bool start_array(size_t) override { return Begin(); }

  bool number_float(number_float_t value, const string_t& text) override {
    if (text.find_first_of(".eE") != string_t::npos) return Add(value);
    return Add(ordered_json::binary(std::vector<uint8_t>(text.begin(), text.end())));
  }

  bool key(string_t& name) override {
    Container& object = open_.back();
    object.next = object.places.try_emplace(std::move(name), object.values.size()).first->second;
    return true;
  }

  bool end_array() override {
    ordered_json array(std::move(open_.back().values));
    open_.pop_back();
    return Add(std::move(array));
  }

  // An ordered_json searches all of its keys at each insertion, so the members are appended to the
  // vector that it is made of.
  bool end_object() override {
    Container& read = open_.back();
    std::vector<const std::string*> keys(read.values.size());
    for (const auto& [name, place] : read.places) keys[place] = &name;
    ordered_json object = ordered_json::object();
    ordered_json::object_t::Container& members = object.get_ref<ordered_json::object_t&>();
    members.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      members.emplace_back(*keys[i], std::move(read.values[i]));
    }
    open_.pop_back();
    return Add(std::move(object));
  }

  // The syntax has been checked already.
  bool parse_error(size_t, const std::string&, const ordered_json::exception& error) override {
    error_ = absl::InvalidArgumentError(Quoted(error.what()));
    return false;
  }

 private:
  struct Container {
    ordered_json::array_t values;
    absl::flat_hash_map<std::string, size_t> places;  // of an object's keys in `values`
    size_t next = 0;                                  // the place of the value being read
  };

  bool Begin() {
    open_.emplace_back();
    return true;
  }

  bool Add(ordered_json value) {
    if (++count_ > kMaxChatJsonValues) {
      error_ = Invalid("holds more than the limit of %d JSON values", kMaxChatJsonValues);
      return false;
    }
    Container& parent = open_.back();
    if (parent.next == parent.values.size()) parent.values.emplace_back();
    parent.values[parent.next++] = std::move(value);
    return true;
  }

  std::vector<Container> open_;
  int count_ = 0;
  absl::Status error_;
};

}  // namespace

absl::StatusOr<ordered_json> ParseChatJson(std::string_view text) {
  LS_ASSIGN_OR_RETURN(const std::string_view value, CheckJsonValue(text));
  return OrderedBuilder().Build(value);
}

}  // namespace lockstep
