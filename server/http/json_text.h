// JSON that is written straight to text, since a tree takes many times the size of its text. The
// text is a Cord: it grows without being moved, and its bytes are shared wherever it is used again.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace lockstep::http {

// It parses back to the same fp32, and to the same number as a double. null if it is not finite.
std::string JsonFloat(float value);
// Bytes that form no character become U+FFFD.
std::string JsonQuoted(std::string_view text);

class JsonList {
 public:
  // One item, whose text is the pieces joined as by absl::StrCat.
  template <typename... Pieces>
  void Add(const Pieces&... pieces) {
    items_.Append(absl::StrCat(Comma(), pieces...));
  }
  // One item, or several with commas between them, or none.
  void AddText(const absl::Cord& items);

  bool empty() const { return items_.empty(); }
  const absl::Cord& items() const { return items_; }
  absl::Cord text() const;

 private:
  const char* Comma() const { return empty() ? "" : ","; }

  absl::Cord items_;
};

// The items of one list, and then those of another.
absl::Cord Joined(JsonList first, const JsonList& second);

class JsonString {
 public:
  // It must not end inside a character.
  void Append(std::string_view piece);
  void Append(const JsonString& other) { escaped_.Append(other.escaped_); }
  absl::Cord text() const;

 private:
  absl::Cord escaped_;
};

// A string that holds bytes in base64.
class JsonBase64 {
 public:
  void Append(std::string_view bytes);
  // `header` comes before the bytes. Its size is a multiple of 3.
  absl::Cord text(std::string_view header = {}) const;

 private:
  absl::Cord encoded_;
  std::string rest_;  // the bytes that fill no group of 3 yet
};

// Its members stay in order. Their keys need no escaping.
class JsonObject {
 public:
  JsonObject& Add(const char* key, const nlohmann::ordered_json& value);
  // An empty text stands for null.
  JsonObject& AddText(const char* key, const absl::Cord& text);
  absl::Cord text() const;

 private:
  JsonList members_;
};

}  // namespace lockstep::http
