#pragma once

#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <variant>

namespace lockstep::http {

// A JSON value of a request, read where it lies in the body. A tree of values would take 8 to 60
// times the body's size. The text must outlive it.
class Input {
 public:
  class Iterator;

  // null
  Input() = default;
  // `text` is one value with no space around it, from text that has passed CheckJsonObject.
  explicit Input(std::string_view text) : text_(text) {}

  std::string_view text() const { return text_; }
  bool is_null() const { return text_[0] == 'n'; }
  bool is_boolean() const { return text_[0] == 't' || text_[0] == 'f'; }
  bool is_number() const { return text_[0] == '-' || (text_[0] >= '0' && text_[0] <= '9'); }
  bool is_string() const { return text_[0] == '"'; }
  bool is_array() const { return text_[0] == '['; }
  bool is_object() const { return text_[0] == '{'; }

  // Each requires a value of its type. A number has the first type that holds it as it is written.
  bool boolean() const { return text_[0] == 't'; }
  std::variant<int64_t, uint64_t, double> number() const;
  std::string string() const;

  // An array's items, or an object's keys and values by turns. Other values have none.
  Iterator begin() const;
  Iterator end() const;
  // It reads them all.
  size_t size() const;
  // An object's last member of that name, or else null. It too reads them all.
  Input operator[](std::string_view key) const;

 private:
  std::string_view text_ = "null";
};

class Input::Iterator {
 public:
  using iterator_category = std::input_iterator_tag;
  using value_type = Input;
  using difference_type = std::ptrdiff_t;
  using pointer = const Input*;
  using reference = Input;

  Iterator() = default;

  Input operator*() const { return Input({item_, item_end_}); }
  Iterator& operator++();
  void operator++(int) { ++*this; }
  bool operator==(const Iterator& other) const { return item_ == other.item_; }

 private:
  friend class Input;
  // At the first item from `from` on.
  explicit Iterator(const char* from) : item_end_(from) { ++*this; }

  const char* item_ = nullptr;  // null at the end
  const char* item_end_ = nullptr;
};

}  // namespace lockstep::http
