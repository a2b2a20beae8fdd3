#include "server/grpc/engine_call.h"

namespace lockstep {
namespace {

class UnaryCall final : public GeneratingCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(CallContext context, v1::GenerateResponse& response)
      : GeneratingCall(std::move(context)), response_(response) {}

  absl::Status Deliver(const Delta& delta) override {
    builder_.Add(delta, prompt_);
    absl::Status room = Hold(BytesOf(delta));
    if (IsAbort(delta)) return absl::OkStatus();
    LS_RETURN_IF_ERROR(CheckFits(held_bytes()));
    return room;
  }

  void Close(absl::Status status) override {
    FinishUnary(std::move(status), [this] { response_ = std::move(builder_.Finish()); });
  }

 private:
  ReplyBuilder builder_;
  v1::GenerateResponse& response_;
};

class ScoreCall final : public EngineCall<grpc::ServerUnaryReactor> {
 public:
  ScoreCall(CallContext context, v1::ScoreResponse& response)
      : EngineCall(std::move(context)), response_(response) {}

  absl::Status Deliver(const Delta& delta) override {
    if (delta.scores) Append(*delta.scores, *delta.weights, response_);
    response_.mutable_routed_experts()->Add(delta.routes.begin(), delta.routes.end());
    return Hold(BytesOf(delta));
  }

  grpc::ServerUnaryReactor* Score(const v1::ScoreRequest& proto) {
    return Start(0, [this, &proto](const Engine& engine) -> absl::StatusOr<ScoreRequest> {
      ScoreRequest request = FromProto(proto);
      LS_RETURN_IF_ERROR(Validate(request, LimitsOf(engine.model())));
      LS_RETURN_IF_ERROR(CheckFits(OutputOf(request, engine.model().spec)));
      return request;
    });
  }

  void Close(absl::Status status) override { FinishUnary(std::move(status)); }

 private:
  v1::ScoreResponse& response_;
};

}  // namespace

grpc::ServerUnaryReactor* StartGenerate(CallContext context, const v1::GenerateRequest& request,
                                        v1::GenerateResponse& response) {
  return (new UnaryCall(std::move(context), response))->Generate(request);
}

grpc::ServerUnaryReactor* StartScore(CallContext context, const v1::ScoreRequest& request,
                                     v1::ScoreResponse& response) {
  return (new ScoreCall(std::move(context), response))->Score(request);
}

}  // namespace lockstep
