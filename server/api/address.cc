#include "server/api/address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "base/status.h"

namespace lockstep {
namespace {

// 0, or an errno.
int TryBind(const addrinfo& address) {
  const int fd = socket(address.ai_family, address.ai_socktype, address.ai_protocol);
  if (fd < 0) return errno;
  const int on = 1;  // as gRPC does, so that connections left by a previous run do not count
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const int error = bind(fd, address.ai_addr, address.ai_addrlen) == 0 ? 0 : errno;
  close(fd);
  return error;
}

bool IsLoopback(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> 24 ==
         IN_LOOPBACKNET;
}

}  // namespace

absl::StatusOr<Addresses> Resolve(const std::string& host, int port, const char* what) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(WithoutBrackets(host).c_str(), std::to_string(port).c_str(),
                                    &hints, &found)) {
    return Invalid("%s is %s: %s", what, Quoted(host), gai_strerror(error));
  }
  return Addresses(found, freeaddrinfo);
}

bool IsLoopback(const std::string& host) {
  const absl::StatusOr<Addresses> found = Resolve(host, 0, "--host");
  if (!found.ok()) return false;
  for (const addrinfo* address = found->get(); address != nullptr; address = address->ai_next) {
    if (!IsLoopback(*address->ai_addr)) return false;
  }
  return true;
}

std::string WithoutBrackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

std::string JoinAddress(const std::string& host, int port) {
  const std::string bare = WithoutBrackets(host);
  return bare.find(':') == std::string::npos ? absl::StrCat(bare, ":", port)
                                             : absl::StrCat("[", bare, "]:", port);
}

absl::StatusOr<std::string> OwnAddressTowards(const std::string& host, const char* flag) {
  LS_ASSIGN_OR_RETURN(const Addresses found, Resolve(host, 1, flag));
  // Connecting a datagram socket chooses a route, and sends nothing.
  const int fd = socket(found->ai_family, SOCK_DGRAM, 0);
  sockaddr_storage own{};
  socklen_t size = sizeof(own);
  auto* address = reinterpret_cast<sockaddr*>(&own);
  char text[NI_MAXHOST] = {};
  const bool routed =
      connect(fd, found->ai_addr, found->ai_addrlen) == 0 && getsockname(fd, address, &size) == 0 &&
      getnameinfo(address, size, text, sizeof(text), nullptr, 0, NI_NUMERICHOST) == 0;
  close(fd);
  if (!routed) return Invalid("%s is %s, to which there is no route", flag, Quoted(host));
  return text;
}

absl::Status CheckCanListen(const std::string& host, int port, const char* host_flag,
                            const char* port_flag) {
  LS_ASSIGN_OR_RETURN(const Addresses found, Resolve(host, port, host_flag));

  // A name may have addresses that this machine lacks. None may belong to another program.
  int result = EADDRNOTAVAIL;
  for (const addrinfo* address = found.get(); address != nullptr && result != EADDRINUSE;
       address = address->ai_next) {
    const int error = TryBind(*address);
    if (result != 0 || error == EADDRINUSE) result = error;
  }
  if (result == 0) return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat("cannot listen on %s: %s (see %s and %s)",
                                                JoinAddress(host, port), std::strerror(result),
                                                host_flag, port_flag));
}

}  // namespace lockstep
