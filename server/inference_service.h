#pragma once

#include <memory>

#include "server/credentials.h"
#include "server/lifecycle.h"
#include "server/waiting_output.h"

namespace grpc {
class Service;
}

namespace lockstep {

// Or why the model has none.
absl::StatusOr<const Tokenizer*> TokenizerOf(const Engine& engine);

// No call holds more than --max-output-mb that its client has not received.
std::unique_ptr<grpc::Service> MakeInferenceService(const Lifecycle& lifecycle,
                                                    const ServerOptions& options,
                                                    std::optional<BearerKey> key,
                                                    WaitingOutput& waiting);

}  // namespace lockstep
