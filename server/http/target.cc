#include "server/http/target.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "server/http/errors.h"

namespace lockstep::http {
namespace {

std::pair<std::string, std::string> SplitAtFirst(const std::string& text, char separator) {
  return absl::StrSplit(text, absl::MaxSplits(separator, 1));
}

absl::StatusOr<std::string> PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%') {
      const std::string_view digits = text.substr(i + 1, 2);
      if (std::from_chars(digits.begin(), digits.end(), byte, 16).ptr - digits.begin() != 2) {
        return Invalid("the URL has %s; expected two hex digits after each %%", Quoted(text));
      }
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

struct KeyRule {
  bool repeats = false;
  std::string only_value;  // empty: any
};

std::map<std::string, KeyRule> KeyRules(std::string_view keys) {
  std::map<std::string, KeyRule> rules;
  for (absl::string_view word :
       absl::StrSplit(absl::string_view(keys.data(), keys.size()), ' ', absl::SkipEmpty())) {
    const bool repeats = absl::ConsumeSuffix(&word, "...");
    const auto [key, value] = SplitAtFirst(std::string(word), '=');
    rules[key] = {repeats, value};
  }
  return rules;
}

// In lower case, and without a port or the dot of a fully qualified name.
std::string HostName(std::string_view authority) {
  const size_t colon = authority.rfind(':');
  if (colon != std::string_view::npos &&
      std::ranges::all_of(authority.substr(colon + 1), absl::ascii_isdigit)) {
    authority = authority.substr(0, colon);
  }
  if (authority.ends_with('.')) authority.remove_suffix(1);
  return absl::AsciiStrToLower(std::string(authority));
}

bool IsIpAddress(const std::string& name) {
  if (name.find('\0') != std::string::npos) return false;
  in6_addr address{};
  return name.starts_with('[') && name.ends_with(']')
             ? inet_pton(AF_INET6, name.substr(1, name.size() - 2).c_str(), &address) == 1
             : inet_pton(AF_INET, name.c_str(), &address) == 1;
}

}  // namespace

absl::StatusOr<Target> ParseTarget(std::string_view text) {
  const auto [path, query] = SplitAtFirst(std::string(text), '?');
  Target target;
  LS_ASSIGN_OR_RETURN(target.path, PercentDecoded(path));
  for (const absl::string_view part : absl::StrSplit(query, '&', absl::SkipEmpty())) {
    auto [key, value] = SplitAtFirst(absl::StrReplaceAll(part, {{"+", " "}}), '=');
    LS_ASSIGN_OR_RETURN(key, PercentDecoded(key));
    LS_ASSIGN_OR_RETURN(value, PercentDecoded(value));
    target.query.emplace(std::move(key), std::move(value));
  }
  return target;
}

absl::Status CheckQuery(const QueryPairs& query, std::string_view keys) {
  if (query.empty()) return absl::OkStatus();
  const std::map<std::string, KeyRule> rules = KeyRules(keys);
  for (const auto& [key, value] : query) {
    const auto found = rules.find(key);
    if (found == rules.end()) {
      const std::string known = absl::StrJoin(
          rules, ", ", [](std::string* out, const auto& rule) { *out += rule.first; });
      return AboutField(key, Invalid("the query has the key %s; this route takes %s", Quoted(key),
                                     known.empty() ? "none" : known));
    }
    const KeyRule& rule = found->second;
    if (!rule.repeats && query.count(key) > 1) {
      return AboutField(key, Invalid("the query has %s more than once; keep one", key));
    }
    if (!rule.only_value.empty() && value != rule.only_value) {
      return AboutField(
          key, Invalid("%s is %s; only %s is implemented", key, Quoted(value), rule.only_value));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckHost(std::string_view header, std::string_view own_host) {
  const std::string name = HostName(header);
  if (header.empty() || IsIpAddress(name) || name == "localhost" || name.ends_with(".localhost") ||
      name == HostName(own_host)) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrCat("Host is ", Quoted(header),
                   ", and this port is on loopback; call it localhost, by an IP address, or by the "
                   "name in --host"));
}

}  // namespace lockstep::http
