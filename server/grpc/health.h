#pragma once

#include <memory>

#include "server/api/lifecycle.h"

namespace grpc {
class Service;
}

namespace lockstep {

// grpc.health.v1.Health. gRPC's own starts as SERVING, and can be corrected only once it listens.
std::unique_ptr<grpc::Service> MakeHealthService(Lifecycle& lifecycle);

}  // namespace lockstep
