#pragma once

#include <memory>

#include "server/grpc/grpc_server.h"
#include "server/http/front.h"

namespace lockstep {

struct Ports {
  std::unique_ptr<GrpcServer> grpc;
  std::unique_ptr<http::Front> http;  // may be null
};

// Opens the ports, and logs how they are secured. The arguments must outlive them.
absl::StatusOr<Ports> Listen(const ServerOptions& options, Lifecycle& lifecycle);

}  // namespace lockstep
