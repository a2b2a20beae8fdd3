#pragma once

#include <memory>

#include "server/api/credentials.h"
#include "server/api/lifecycle.h"
#include "server/api/waiting_output.h"

namespace grpc {
class Service;
}

namespace lockstep {

// No call holds more than --max-output-mb that its client has not received.
std::unique_ptr<grpc::Service> MakeInferenceService(const Lifecycle& lifecycle,
                                                    const ServerOptions& options,
                                                    std::optional<BearerKey> key,
                                                    WaitingOutput& waiting);

}  // namespace lockstep
