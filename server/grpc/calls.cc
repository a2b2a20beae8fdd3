#include "server/grpc/calls.h"

#include <algorithm>
#include <atomic>
#include <list>

#include "base/mutex.h"
#include "server/api/replies.h"
#include "server/api/translate.h"

namespace lockstep {
namespace {

// A stream's backlog is cut into messages of about this size. Clients refuse 4 MB by default.
constexpr int64_t kMessageBytes = 1 << 20;
// A message as small as this is used again, so that a token allocates next to nothing.
constexpr int64_t kSpareBytes = 4 << 10;

// No limit refuses the delta that ends an aborted sample, which would lose its tokens.
bool IsAbort(const Delta& delta) { return delta.finish_reason == FinishReason::kAbort; }

// gRPC calls OnDone only after Finish, and Finish follows Close, so the engine never holds a sink
// that is gone.
template <typename Reactor>
class Call : public Reactor, public Sink {
 public:
  explicit Call(CallContext context) : context_(std::move(context)) {}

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
  const Model& model() const { return (*context_.engine)->model(); }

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
class GeneratingCall : public Call<Reactor> {
 public:
  using Call<Reactor>::Call;

  Reactor* Generate(const v1::GenerateRequest& proto) {
    constexpr bool kUnary = std::is_same_v<Reactor, grpc::ServerUnaryReactor>;
    return this->Start(
        proto.prompt().size(),
        [this, &proto](const Engine& engine) -> absl::StatusOr<GenerateRequest> {
          LS_ASSIGN_OR_RETURN(GenerateRequest request, FromProto(proto, engine.model()));
          LS_RETURN_IF_ERROR(Validate(request, LimitsOf(engine.model())));
          const int64_t room = engine.model().max_model_len - std::ssize(request.prompt);
          const LeastOutput least =
              LeastOutputOf(request, CertainTokens(proto.sampling(), room), engine.model().config);
          LS_RETURN_IF_ERROR(this->CheckFits(kUnary ? least.whole : least.first_delta));
          prompt_ = request.prompt;
          return request;
        });
  }

 protected:
  std::vector<int32_t> prompt_;  // until it is in a reply
};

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

class ScoreCall final : public Call<grpc::ServerUnaryReactor> {
 public:
  ScoreCall(CallContext context, v1::ScoreResponse& response)
      : Call(std::move(context)), response_(response) {}

  absl::Status Deliver(const Delta& delta) override {
    if (delta.scores) Append(*delta.scores, *delta.weights, response_);
    response_.mutable_routed_experts()->Add(delta.routes.begin(), delta.routes.end());
    return Hold(BytesOf(delta));
  }

  grpc::ServerUnaryReactor* Score(const v1::ScoreRequest& proto) {
    return Start(0, [this, &proto](const Engine& engine) -> absl::StatusOr<ScoreRequest> {
      ScoreRequest request = FromProto(proto);
      LS_RETURN_IF_ERROR(Validate(request, LimitsOf(engine.model())));
      LS_RETURN_IF_ERROR(CheckFits(OutputOf(request, engine.model().config)));
      return request;
    });
  }

  void Close(absl::Status status) override { FinishUnary(std::move(status)); }

 private:
  v1::ScoreResponse& response_;
};

// One write is in flight at a time. Deltas that arrive meanwhile are joined, so a slow client gets
// fewer, larger messages and never holds up the engine.
class StreamCall final : public GeneratingCall<grpc::ServerWriteReactor<v1::GenerateResponse>> {
 public:
  StreamCall(CallContext context, int64_t min_message_bytes)
      : GeneratingCall(std::move(context)), min_message_bytes_(min_message_bytes) {}

  absl::Status Deliver(const Delta& delta) override {
    const MutexLock lock(mutex_);
    if (broken_) return absl::CancelledError("the client has gone");
    if (absl::Status full = Hold(BytesOf(delta)); !full.ok() && !IsAbort(delta)) {
      // A client that gathers a whole reply has asked for more than it could be given at once.
      absl::Status never = CheckFits(min_message_bytes_ > 0 ? held_bytes() : BytesOf(delta));
      int64_t dropped = BytesOf(delta);
      for (const ReplyBuilder& message : std::exchange(backlog_, {})) dropped += message.bytes();
      Hold(-dropped).IgnoreError();
      return never.ok() ? full : never;
    }
    if (BytesOf(delta) > message_bytes()) {
      InPieces(delta, message_bytes(), model().config,
               [this](const Delta& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { Queue(piece); });
    } else {
      Queue(delta);
    }
    if (HasMessage()) AdvanceSoon();
    return absl::OkStatus();
  }

  void Close(absl::Status status) override {
    const MutexLock lock(mutex_);
    closed_ = std::move(status);
    AdvanceSoon();
  }

  void OnWriteDone(bool ok) override {
    MutexLock lock(mutex_);
    Hold(-in_flight_.front().bytes()).IgnoreError();
    spare_.clear();
    if (in_flight_.front().bytes() <= kSpareBytes) {
      in_flight_.front().Clear();
      spare_.swap(in_flight_);
    }
    in_flight_.clear();
    broken_ |= !ok;
    lock.Unlock();
    Advance();
  }

 private:
  int64_t message_bytes() const {
    if (min_message_bytes_ <= 0) return kMessageBytes;
    return std::clamp(min_message_bytes_, kMessageBytes / 16, kMessageBytes);
  }

  void Queue(const Delta& delta) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (backlog_.empty() || backlog_.back().bytes() + BytesOf(delta) > message_bytes()) {
      if (!backlog_.empty()) Hold(-backlog_.back().Pack()).IgnoreError();
      if (spare_.empty()) spare_.emplace_back();
      backlog_.splice(backlog_.end(), spare_);
    }
    backlog_.back().Add(delta, prompt_);
  }

  // Whether one is ready to be sent.
  bool HasMessage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (backlog_.size() != 1) return !backlog_.empty();
    return closed_ || backlog_.front().bytes() >= min_message_bytes_;
  }

  void AdvanceSoon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::exchange(busy_, true)) return;
    workers().HandOff(0, [this] { Advance(); });
  }

  // Calls gRPC without the lock, since after Finish another thread may delete this call.
  void Advance() {
    MutexLock lock(mutex_);
    if (HasMessage() && !broken_) {
      in_flight_.splice(in_flight_.end(), backlog_, backlog_.begin());
      ReplyBuilder& message = in_flight_.front();
      lock.Unlock();
      StartWrite(&message.Finish());
    } else if (closed_) {
      grpc::Status status = ToGrpc(*closed_);
      lock.Unlock();
      Finish(std::move(status));
    } else {
      busy_ = false;
    }
  }

  const int64_t min_message_bytes_;
  Mutex mutex_;
  std::list<ReplyBuilder> backlog_ ABSL_GUARDED_BY(mutex_);
  std::list<ReplyBuilder> in_flight_ ABSL_GUARDED_BY(mutex_);  // one or none, as is the next
  std::list<ReplyBuilder> spare_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;    // a write or the end is under way
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;  // the client has gone
  std::optional<absl::Status> closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

grpc::ServerUnaryReactor* StartGenerate(CallContext context, const v1::GenerateRequest& request,
                                        v1::GenerateResponse& response) {
  return (new UnaryCall(std::move(context), response))->Generate(request);
}

grpc::ServerWriteReactor<v1::GenerateResponse>* StartGenerateStream(
    CallContext context, const v1::GenerateRequest& request) {
  return (new StreamCall(std::move(context), request.min_message_bytes()))->Generate(request);
}

grpc::ServerUnaryReactor* StartScore(CallContext context, const v1::ScoreRequest& request,
                                     v1::ScoreResponse& response) {
  return (new ScoreCall(std::move(context), response))->Score(request);
}

}  // namespace lockstep
