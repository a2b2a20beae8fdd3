// Between the protos and the runtime's types.
#pragma once

#include <grpcpp/support/status.h>

#include "kernels/backend.h"
#include "lockstep/v1/inference.pb.h"
#include "runtime/engine/request.h"
#include "runtime/executor/model_info.h"
#include "server/api/options.h"

namespace lockstep {

grpc::Status ToGrpc(const absl::Status& status);

// Or why the model has none.
absl::StatusOr<const Tokenizer*> TokenizerOf(const ModelInfo& model);

// The longest text that is worth tokenizing as a prompt.
size_t MaxPromptBytes(const ModelInfo& model);
// Tokenizes a text prompt. The engine checks the values.
absl::StatusOr<GenerateRequest> FromProto(const v1::GenerateRequest& proto, const ModelInfo& model);
ScoreRequest FromProto(const v1::ScoreRequest& proto);
TraceRequest FromProto(const v1::TraceRequest& proto);

void Append(const Delta& delta, v1::Completion& completion);
void Append(const Scores& scores, const WeightIdentity& weights, v1::ScoreResponse& response);
void Append(const Delta& delta, v1::ScoreResponse& response);
void Append(const Delta& delta, v1::TraceResponse& response);

v1::ServerInfo Describe(const ServerOptions& options, const ModelInfo& model,
                        Arithmetic arithmetic);

}  // namespace lockstep
