#include "server/http/chat/python_literal.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace lockstep::http::chat {
namespace {

// Respells the escape whose backslash has been read, and returns how many more bytes it has.
size_t AppendEscape(std::string_view rest, std::string& json) {
  uint32_t code = 0;
  if (rest.starts_with('U') && absl::SimpleHexAtoi(std::string(rest.substr(1, 8)), &code) &&
      code >= 0x10000 && code <= 0x10FFFF) {
    code -= 0x10000;
    absl::StrAppendFormat(&json, "\\u%04x\\u%04x", 0xD800 + (code >> 10), 0xDC00 + (code & 0x3FF));
    return 9;
  }
  if (rest.starts_with('x')) {
    json += "\\u00";
  } else if (rest.starts_with('\'')) {
    json += '\'';
  } else {
    json.append("\\").append(rest.substr(0, 1));
  }
  return 1;
}

}  // namespace

std::string PythonLiteralAsJson(std::string_view text) {
  constexpr std::pair<std::string_view, std::string_view> kConstants[] = {
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  std::string json;
  char quote = 0;  // of the string that is open
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (quote == 0 ? c == '\'' || c == '"' : c == quote) {
      quote = quote == 0 ? c : '\0';
      json += '"';
    } else if (quote != 0 && c == '\\') {
      at += AppendEscape(text.substr(at + 1), json);
    } else if (c == '"') {
      json += "\\\"";
    } else if (const auto* constant = std::ranges::find_if(
                   kConstants, [&](auto each) { return text.substr(at).starts_with(each.first); });
               quote == 0 && constant != std::end(kConstants)) {
      json += constant->second;
      at += constant->first.size() - 1;
    } else {
      json += c;
    }
  }
  return json;
}

}  // namespace lockstep::http::chat
