#pragma once

#include <memory>

#include "server/api/credentials.h"
#include "server/api/lifecycle.h"

namespace grpc {
class Service;
}

namespace lockstep {

// Where the options leave Control off, its calls say how to turn it on. `lifecycle` must outlive
// it.
std::unique_ptr<grpc::Service> MakeControlService(Lifecycle& lifecycle,
                                                  const ServerOptions& options,
                                                  const Credentials& credentials);

}  // namespace lockstep
