#include "server/http/json_text.h"

#include <charconv>
#include <cmath>
#include <utility>

#include "absl/strings/escaping.h"

namespace lockstep::http {
namespace {

std::string Dumped(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false,
                    nlohmann::ordered_json::error_handler_t::replace);
}

absl::Cord Enclosed(const std::string& open, const absl::Cord& inside, const std::string& close) {
  absl::Cord text(open);
  text.Append(inside);
  text.Append(close);
  return text;
}

std::string InBase64(std::string_view bytes) {
  return absl::Base64Escape({bytes.data(), bytes.size()});
}

}  // namespace

std::string JsonFloat(float value) {
  if (!std::isfinite(value)) return "null";
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), double{value}).ptr);
  // A reader would take it for an integer, and lose the sign of -0.
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

std::string JsonQuoted(std::string_view text) { return Dumped(text); }

void JsonList::AddText(const absl::Cord& items) {
  if (items.empty()) return;
  items_.Append(Comma());
  items_.Append(items);
}

absl::Cord JsonList::text() const { return Enclosed("[", items_, "]"); }

absl::Cord Joined(JsonList first, const JsonList& second) {
  first.AddText(second.items());
  return first.text();
}

void JsonString::Append(std::string_view piece) {
  const std::string quoted = JsonQuoted(piece);
  escaped_.Append(quoted.substr(1, quoted.size() - 2));
}

absl::Cord JsonString::text() const { return Enclosed("\"", escaped_, "\""); }

void JsonBase64::Append(std::string_view bytes) {
  const std::string all = std::exchange(rest_, {}).append(bytes);
  const size_t whole = all.size() / 3 * 3;
  encoded_.Append(InBase64(std::string_view(all).substr(0, whole)));
  rest_ = all.substr(whole);
}

absl::Cord JsonBase64::text(std::string_view header) const {
  return Enclosed('"' + InBase64(header), encoded_, InBase64(rest_) + '"');
}

JsonObject& JsonObject::Add(const char* key, const nlohmann::ordered_json& value) {
  members_.Add("\"", key, "\":", Dumped(value));
  return *this;
}

JsonObject& JsonObject::AddText(const char* key, const absl::Cord& text) {
  members_.AddText(Enclosed(absl::StrCat("\"", key, "\":"), text, text.empty() ? "null" : ""));
  return *this;
}

absl::Cord JsonObject::text() const { return Enclosed("{", members_.items(), "}"); }

}  // namespace lockstep::http
