// Values from JSON, and to JSON as Python's json.dumps writes it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

// A binary value must hold the digits of an integer beyond 64 bits.
Value FromJson(const nlohmann::ordered_json& json, Sandbox& sandbox);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;  // without it, all is on one line
  std::string_view item_separator;
  std::string_view key_separator;
};

Value ToJson(const Value& value, const JsonStyle& style, Sandbox& sandbox);

}  // namespace lockstep::jinja
