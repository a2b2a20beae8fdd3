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

// A call whose reply is one delta.
template <typename Response>
class WholeCall final : public EngineCall<grpc::ServerUnaryReactor> {
 public:
  WholeCall(CallContext context, Response& response)
      : EngineCall(std::move(context)), response_(response) {}

  grpc::ServerUnaryReactor* Submit(const auto& proto) {
    using Request = decltype(FromProto(proto));
    return Start(0, [this, &proto](const Engine& engine) -> absl::StatusOr<Request> {
      Request request = FromProto(proto);
      LS_RETURN_IF_ERROR(Validate(request, LimitsOf(engine.model())));
      LS_RETURN_IF_ERROR(CheckFits(OutputOf(request, engine.model().spec)));
      return request;
    });
  }

  absl::Status Deliver(const Delta& delta) override {
    LS_RETURN_IF_ERROR(CheckFits(BytesOf(delta)));
    Append(delta, response_);
    return Hold(BytesOf(delta));
  }

  void Close(absl::Status status) override { FinishUnary(std::move(status)); }

 private:
  Response& response_;
};

}  // namespace

grpc::ServerUnaryReactor* StartGenerate(CallContext context, const v1::GenerateRequest& request,
                                        v1::GenerateResponse& response) {
  return (new UnaryCall(std::move(context), response))->Generate(request);
}

grpc::ServerUnaryReactor* StartScore(CallContext context, const v1::ScoreRequest& request,
                                     v1::ScoreResponse& response) {
  return (new WholeCall(std::move(context), response))->Submit(request);
}

grpc::ServerUnaryReactor* StartTrace(CallContext context, const v1::TraceRequest& request,
                                     v1::TraceResponse& response) {
  return (new WholeCall(std::move(context), response))->Submit(request);
}

}  // namespace lockstep
