#include "server/ports.h"

#include <sys/resource.h>

#include "base/log.h"
#include "server/api/address.h"

namespace lockstep {
namespace {

// The usual soft limit, 1,024, is fewer connections than a rollout opens.
void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

absl::StatusOr<Ports> Listen(const ServerOptions& options, Lifecycle& lifecycle) {
  LS_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Read(options));
  AllowAllDescriptors();
  Ports ports;
  LS_ASSIGN_OR_RETURN(ports.grpc, GrpcServer::Start(options, credentials, lifecycle));
  std::string http;
  if (options.http_port) {
    LS_ASSIGN_OR_RETURN(ports.http, http::Front::Start(options, credentials, lifecycle,
                                                       ports.grpc->InProcessChannel(),
                                                       ports.grpc->waiting_output()));
    http = ", HTTP on " + JoinAddress(options.host, ports.http->port());
  }
  LogInfo("listening: gRPC on %s%s; TLS %s, API key %s",
          JoinAddress(options.host, ports.grpc->port()), http, credentials.tls ? "on" : "off",
          credentials.api_key ? "on" : "off");
  for (const std::string& name : options.unknown_variables) {
    LogWarning("the variable %s is not one of ours, and does nothing (see --help)", Quoted(name));
  }
  LogInfo("output may wait for clients: %d MiB of each call, and %d MiB in all",
          options.max_output_mb, options.max_total_output_mb);
  return ports;
}

}  // namespace lockstep
