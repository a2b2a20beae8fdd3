// An HTTP request's body, and then after a NUL its target, and after another its Host header.
// nlohmann's parser is the oracle for the body.

#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/check.h"
#include "base/status.h"
#include "loaders/json_file.h"
#include "server/http/errors.h"
#include "server/http/fields.h"
#include "server/http/target.h"
#include "tests/fuzz/fuzz_input.h"

namespace lockstep::fuzz {
namespace {

using nlohmann::json;

// A message may repeat bytes of the request that are no UTF-8. The reply must still be JSON.
bool Answerable(const absl::Status& status) {
  if (status.ok()) return true;
  const http::Response response = http::ErrorResponse(status);
  LS_CHECK(response.status >= 400 && response.status < 500);
  LS_CHECK(response.body.size() < 8000 && json::accept(response.body));
  return false;
}

json TreeOf(const http::Input& value) {
  if (value.is_null()) return nullptr;
  if (value.is_boolean()) return value.boolean();
  if (value.is_number()) return std::visit([](auto each) { return json(each); }, value.number());
  if (value.is_string()) return value.string();
  json tree = value.is_array() ? json::array() : json::object();
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_array()) {
      tree.push_back(TreeOf(*item));
    } else {
      const std::string key = (*item).string();
      tree[key] = TreeOf(*++item);
    }
  }
  return tree;
}

// Whatever a getter gives is what the text says.
template <typename T>
void GetAs(const http::Fields& fields, const std::string& key, const json& expected) {
  if (const std::optional<T> value = fields.Get<T>(key)) LS_CHECK(json(*value) == expected);
}

void ReadFields(const http::Fields& fields, const json& object) {
  for (const auto& [key, value] : object.items()) {
    if (!fields.Has(key)) continue;  // A section stops being read at the first error.
    if (value.is_object()) ReadFields(fields.Section(key), value);
    GetAs<bool>(fields, key, value);
    GetAs<int32_t>(fields, key, value);
    GetAs<int64_t>(fields, key, value);
    GetAs<std::string>(fields, key, value);
    GetAs<std::vector<int32_t>>(fields, key, value);
    GetAs<std::vector<std::string>>(fields, key, value);
    GetAs<std::vector<std::vector<int64_t>>>(fields, key, value);
    fields.Get<uint64_t>(key);
    fields.Get<float>(key);
    fields.OnlyOff({key.c_str()});
    fields.Only(key, {{"type", "text"}});
  }
}

void RunBody(std::string_view text) {
  const json expected = json::parse(text, nullptr, /*allow_exceptions=*/false);
  const absl::StatusOr<std::string_view> object = CheckJsonObject(text);
  if (!Accepted(object.status())) {
    LS_CHECK(!expected.is_object() ||
             absl::StrContains(object.status().message(), "nested deeper"));
    return;
  }
  LS_CHECK(TreeOf(http::Input(*object)) == expected);
  const absl::StatusOr<http::Fields> fields = http::Fields::Parse(std::string(text));
  if (!Answerable(fields.status())) return;
  Answerable(fields->status());
  // Which of a repeated key's values counts is not defined, as the request is refused.
  if (ParseJsonObject(text).ok()) ReadFields(*fields, expected);
}

std::string PercentEncoded(const std::string& text) {
  std::string encoded;
  for (const uint8_t byte : text) absl::StrAppendFormat(&encoded, "%%%02x", byte);
  return encoded;
}

void RunTarget(const std::string& text) {
  const absl::StatusOr<http::Target> target = http::ParseTarget(text);
  if (!Answerable(target.status())) return;
  std::string again = PercentEncoded(target->path) + "?";
  for (const auto& [key, value] : target->query) {
    absl::StrAppend(&again, PercentEncoded(key), "=", PercentEncoded(value), "&");
  }
  const absl::StatusOr<http::Target> same = http::ParseTarget(again);
  LS_CHECK(same.ok() && same->path == target->path && same->query == target->query);

  if (!Answerable(http::CheckQuery(target->query, "mode tags... format=json"))) return;
  const http::QueryPairs& query = target->query;
  LS_CHECK(query.count("mode") <= 1);
  LS_CHECK(query.count("mode") + query.count("tags") + query.count("format") == query.size());
}

void RunHost(const std::string& host) {
  Answerable(http::CheckHost(host, "rollout"));
  // However it starts, this is a name in someone else's domain.
  LS_CHECK(!http::CheckHost(host + ".test:8000", "rollout").ok());
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const lockstep::fuzz::Input input(data, size);
  const std::pair<std::string, std::string> rest =
      absl::StrSplit(std::string(input.rest), absl::MaxSplits('\0', 1));
  lockstep::fuzz::RunBody(input.json);
  lockstep::fuzz::RunTarget(rest.first);
  lockstep::fuzz::RunHost(rest.second);
  return 0;
}
