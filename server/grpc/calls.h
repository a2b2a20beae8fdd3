// The RPCs that wait for the engine. Each returns a reactor that gRPC drives and that deletes
// itself, so no thread waits for a request.
#pragma once

#include <grpcpp/support/server_callback.h>

#include "lockstep/v1/inference.pb.h"
#include "runtime/engine/engine.h"
#include "server/api/waiting_output.h"
#include "server/api/workers.h"

namespace lockstep {

// What all calls share. It must outlive them.
struct CallResources {
  int64_t max_output_bytes = 0;  // that may wait for one call's client
  WaitingOutput& waiting;
  Workers workers;
};

struct CallContext {
  absl::StatusOr<Engine*> engine;  // or why the call is refused
  CallResources& resources;
  std::string reply;  // as in WaitingOutput::Share
};

grpc::ServerUnaryReactor* StartGenerate(CallContext context, const v1::GenerateRequest& request,
                                        v1::GenerateResponse& response);

grpc::ServerWriteReactor<v1::GenerateResponse>* StartGenerateStream(
    CallContext context, const v1::GenerateRequest& request);

grpc::ServerUnaryReactor* StartScore(CallContext context, const v1::ScoreRequest& request,
                                     v1::ScoreResponse& response);

grpc::ServerUnaryReactor* StartTrace(CallContext context, const v1::TraceRequest& request,
                                     v1::TraceResponse& response);

}  // namespace lockstep
