// Whom and what a request asks for: its target, and its Host header.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep::http {

using QueryPairs = std::multimap<std::string, std::string>;

struct Target {
  std::string path;
  QueryPairs query;
};

// Splits "/path?key=value&...", and undoes its percent-encoding. In the query, + is a space.
absl::StatusOr<Target> ParseTarget(std::string_view text);

// Refuses a key that is unknown or repeated, since a misspelt one would leave a default in force.
// `keys` has the route's, with spaces between. "tags..." may be repeated, and "format=json" may
// have no other value.
absl::Status CheckQuery(const QueryPairs& query, std::string_view keys);

// For a port on loopback, which was opened under the name `own_host`. A web page can point its own
// name at 127.0.0.1 (DNS rebinding), and the Host header then has that name. It cannot do so with
// an IP address or with localhost, and a browser never leaves the header out.
absl::Status CheckHost(std::string_view header, std::string_view own_host);

}  // namespace lockstep::http
