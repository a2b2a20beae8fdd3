#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

// "[::1]" becomes "::1".
std::string WithoutBrackets(const std::string& host);

// "host:port", with an IPv6 host in brackets.
std::string JoinAddress(const std::string& host, int port);

// Whether only this machine can reach every address that the host stands for.
bool IsLoopback(const std::string& host);

// The address from which this host would reach that one.
absl::StatusOr<std::string> OwnAddressTowards(const std::string& host, const char* flag);

// Binds the address and lets go of it. This fails with the system's reason, which gRPC does not
// pass on.
absl::Status CheckCanListen(const std::string& host, int port, const char* host_flag,
                            const char* port_flag);

}  // namespace lockstep
