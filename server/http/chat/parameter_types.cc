#include "server/http/chat/parameter_types.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_split.h"
#include "loaders/json_syntax.h"
#include "server/http/chat/python_literal.h"
#include "server/http/json_text.h"

namespace lockstep::http::chat {
namespace {

using nlohmann::json;

enum Type : uint8_t {
  kString = 1,
  kNumber = 2,
  kBoolean = 4,
  kNull = 8,
  kArray = 16,
  kObject = 32
};

uint8_t TypeNamed(const json& name) {
  static const std::map<std::string, uint8_t> kTypes = {
      {"string", kString}, {"number", kNumber}, {"integer", kNumber}, {"boolean", kBoolean},
      {"null", kNull},     {"array", kArray},   {"object", kObject}};
  const auto found = name.is_string() ? kTypes.find(name) : kTypes.end();
  return found == kTypes.end() ? 0 : found->second;
}

uint8_t TypeOf(const Input& value) {
  if (value.is_string()) return kString;
  if (value.is_number()) return kNumber;
  if (value.is_boolean()) return kBoolean;
  if (value.is_null()) return kNull;
  return value.is_array() ? kArray : kObject;
}

// Null if there is none. Iterating over null gives nothing, and over another scalar gives itself.
const json& Member(const json& object, const std::string& key) {
  static const json kNothing;
  return object.contains(key) ? object[key] : kNothing;
}

// Of the schemas in one tool's parameters.
class SchemaReader {
 public:
  explicit SchemaReader(const json& root) : root_(root) {}

  // Each schema is read once, since references can repeat and form cycles.
  uint8_t AllowedTypes(const json& schema, int depth = 0) {
    const auto [known, is_new] = known_.emplace(&schema, 0);
    if (!is_new || depth > kMaxJsonDepth) return known->second;
    uint8_t types = Member(schema, "nullable") == true ? kNull : 0;
    for (const json& name : Member(schema, "type")) types |= TypeNamed(name);
    for (const json& value : Member(schema, "enum")) types |= TypeNamed(value.type_name());
    if (schema.contains("const")) types |= TypeNamed(schema["const"].type_name());
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const json& option : Member(schema, key)) types |= AllowedTypes(option, depth + 1);
    }
    if (const json& reference = Member(schema, "$ref"); reference.is_string()) {
      types |= AllowedTypes(Resolve(reference), depth + 1);
    }
    return known->second = types;
  }

 private:
  // Such as "#/$defs/Colour", which pydantic writes for an enum.
  const json& Resolve(const std::string& reference) const {
    const json* schema = &root_;
    for (const absl::string_view key : absl::StrSplit(reference, '/')) {
      if (key != "#") schema = &Member(*schema, std::string(key));
    }
    return *schema;
  }

  const json& root_;
  std::map<const json*, uint8_t> known_;
};

// The one JSON value that `text` holds, without space around it.
std::optional<std::string> OneValue(std::string_view text) {
  const std::string wrapped = R"({"":)" + std::string(text) + "}";
  if (!CheckJsonObject(wrapped).ok() || Input(wrapped).size() != 2) return std::nullopt;
  return std::string((*std::next(Input(wrapped).begin())).text());
}

}  // namespace

ParameterTypes::ParameterTypes(const Input& tools) {
  for (const Input tool : tools) {
    const json parsed = json::parse(tool.text(), nullptr, /*allow_exceptions=*/false);
    const json& name = Member(Member(parsed, "function"), "name");
    const json& root = Member(Member(parsed, "function"), "parameters");
    if (!name.is_string() || !Member(root, "properties").is_object()) continue;
    SchemaReader reader(root);
    std::map<std::string, uint8_t>& parameters = types_[name];
    for (const auto& [parameter, schema] : root["properties"].items()) {
      parameters[parameter] = reader.AllowedTypes(schema);
    }
  }
}

std::string ParameterTypes::ToJson(const std::string& tool, const std::string& parameter,
                                   std::string_view text) const {
  uint8_t allowed = 0;
  if (const auto found = types_.find(tool); found != types_.end()) {
    if (const auto own = found->second.find(parameter); own != found->second.end()) {
      allowed = own->second;
    }
  }
  std::optional<std::string> value = OneValue(text);
  if (!value) value = OneValue(PythonLiteralAsJson(text));
  // Since a string is written bare, quotes are a part of it.
  const uint8_t type = value ? TypeOf(Input(*value)) : uint8_t{kString};
  const bool is_string = type == kString || ((allowed & kString) != 0 && (allowed & type) == 0);
  return is_string || !value ? JsonQuoted(text) : *value;
}

}  // namespace lockstep::http::chat
