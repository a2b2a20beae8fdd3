#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

struct addrinfo;

namespace lockstep {

// "[::1]" becomes "::1".
std::string WithoutBrackets(const std::string& host);

// "host:port", with an IPv6 host in brackets.
std::string JoinAddress(const std::string& host, int port);

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// A host's TCP addresses. An error calls the host `what`.
absl::StatusOr<Addresses> Resolve(const std::string& host, int port, const char* what);

// Whether only this machine can reach every address that the host stands for.
bool IsLoopback(const std::string& host);

// The address from which this host would reach that one.
absl::StatusOr<std::string> OwnAddressTowards(const std::string& host, const char* flag);

// Binds the address and lets go of it. This fails with the system's reason, which gRPC does not
// pass on.
absl::Status CheckCanListen(const std::string& host, int port, const char* host_flag,
                            const char* port_flag);

}  // namespace lockstep
