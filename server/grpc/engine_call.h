// What the calls in calls.h have in common: submission, cancellation and the limits on output.
#pragma once

#include <atomic>

#include "server/api/replies.h"
#include "server/api/translate.h"
#include "server/grpc/calls.h"

namespace lockstep {

// No limit refuses the delta that ends an aborted sample, which would lose its tokens.
inline bool IsAbort(const Delta& delta) { return delta.finish_reason == FinishReason::kAbort; }

// gRPC calls OnDone only after Finish, and Finish follows Close, so the engine never holds a sink
// that is gone.
template <typename Reactor>
class EngineCall : public Reactor, public Sink {
 public:
  explicit EngineCall(CallContext context) : context_(std::move(context)) {}

  // `parse(engine)` gives the request, and has `bytes` of text to tokenise.
  template <typename Parse>
  Reactor* Start(size_t bytes, Parse parse) {
    const auto submit = [this, parse]() -> absl::Status {
      LS_ASSIGN_OR_RETURN(Engine * engine, context_.engine);
      LS_RETURN_IF_ERROR(held_.CheckStart());
      if (cancelled_) return absl::CancelledError();
      LS_ASSIGN_OR_RETURN(auto request, parse(*engine));
      LS_ASSIGN_OR_RETURN(ticket_, engine->Submit(std::move(request), *this));
      if (cancelled_) engine->Cancel(ticket_);
      return absl::OkStatus();
    };
    workers().Run(context_.engine.ok() ? bytes : 0, [this, submit] {
      if (absl::Status refusal = submit(); !refusal.ok()) Close(std::move(refusal));
      Release();
    });
    return this;
  }

  // Deadlines end here too.
  void OnCancel() final {
    cancelled_ = true;
    if (ticket_ != 0) (*context_.engine)->Cancel(ticket_);
  }
  void OnDone() final { Release(); }

 protected:
  Workers& workers() const { return context_.resources.workers; }
  const ModelInfo& model() const { return (*context_.engine)->model(); }

  // Refuses output that has to be held all at once, and that no idle daemon could hold.
  absl::Status CheckFits(int64_t bytes) const {
    const CallResources& limits = context_.resources;
    return CheckReplyFits(bytes, limits.max_output_bytes, limits.waiting.limit());
  }
  int64_t held_bytes() const { return held_.bytes(); }

  // Counts output that has not been sent, or with a negative number output that has. When all calls
  // together hold too much, one that holds next to nothing may go on.
  absl::Status Hold(int64_t bytes) {
    held_.Resize(held_bytes() + bytes);
    if (const int64_t limit = context_.resources.max_output_bytes; held_bytes() > limit) {
      return WaitingOutput::TooMuch("this client", "--max-output-mb", limit);
    }
    return held_.Check();
  }

  // Finishing a unary call encodes its reply.
  void FinishUnary(absl::Status status, std::function<void()> fill = [] {}) {
    workers().HandOff(held_bytes(), [this, status = std::move(status), fill = std::move(fill)] {
      if (status.ok()) fill();
      this->Finish(ToGrpc(status));
    });
  }

 private:
  void Release() {
    if (--owners_ == 0) delete this;
  }

  const CallContext context_;
  std::atomic<int> owners_ = 2;  // gRPC, and whoever submits
  std::atomic<Ticket> ticket_ = 0;
  std::atomic<bool> cancelled_ = false;
  WaitingOutput::Share held_{context_.resources.waiting, context_.reply};
};

template <typename Reactor>
class GeneratingCall : public EngineCall<Reactor> {
 public:
  using EngineCall<Reactor>::EngineCall;

  Reactor* Generate(const v1::GenerateRequest& proto) {
    constexpr bool kUnary = std::is_same_v<Reactor, grpc::ServerUnaryReactor>;
    return this->Start(
        proto.prompt().size() + proto.output_token_ids_size() * sizeof(int32_t),
        [this, &proto](const Engine& engine) -> absl::StatusOr<GenerateRequest> {
          LS_ASSIGN_OR_RETURN(GenerateRequest request, FromProto(proto, engine.model()));
          LS_RETURN_IF_ERROR(Validate(request, LimitsOf(engine.model())));
          const int64_t room = engine.model().max_model_len - std::ssize(request.prompt);
          const LeastOutput least =
              LeastOutputOf(request, CertainTokens(proto.sampling(), room), engine.model().spec);
          LS_RETURN_IF_ERROR(this->CheckFits(kUnary ? least.whole : least.first_delta));
          prompt_ = request.prompt;
          return request;
        });
  }

 protected:
  std::vector<int32_t> prompt_;  // until it is in a reply
};

}  // namespace lockstep
