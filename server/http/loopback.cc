#include "server/http/loopback.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include "server/api/waiting_output.h"

namespace lockstep::http {
namespace {

using google::protobuf::Message;

// On the wire every kind of method is a stream both ways.
class Reactor final : public grpc::ClientBidiReactor<Message, Message> {
 public:
  explicit Reactor(Rpc rpc) : rpc_(std::move(rpc)) {}

  std::function<void()> Start(const std::shared_ptr<grpc::Channel>& channel) {
    std::function<void()> cancel = [weak = std::weak_ptr(context_)] {
      if (const auto context = weak.lock()) context->TryCancel();
    };
    if (!rpc_.authorization.empty()) context_->AddMetadata("authorization", rpc_.authorization);
    if (!rpc_.reply.empty()) context_->AddMetadata(WaitingOutput::kReplyKey, rpc_.reply);
    grpc::TemplatedGenericStub<Message, Message>(channel).PrepareBidiStreamingCall(
        context_.get(), rpc_.method, {}, this);
    StartWriteLast(rpc_.request.get(), {});
    StartRead(rpc_.response.get());
    AddHold();  // Reads start from other threads.
    StartCall();
    return cancel;
  }

  // The call may last for minutes, and the server has its own copy.
  void OnWriteDone(bool) override { rpc_.request = nullptr; }

  void OnReadDone(bool ok) override {
    if (!ok || !rpc_.on_response) return RemoveHold();
    rpc_.on_response([this] { StartRead(rpc_.response.get()); });
  }

  void OnDone(const grpc::Status& status) override {
    // The two libraries number their codes alike.
    absl::Status outcome(static_cast<absl::StatusCode>(status.error_code()),
                         status.error_message());
    const auto on_done = std::move(rpc_.on_done);
    delete this;
    on_done(std::move(outcome));
  }

 private:
  Rpc rpc_;
  const std::shared_ptr<grpc::ClientContext> context_ = std::make_shared<grpc::ClientContext>();
};

}  // namespace

std::function<void()> StartRpc(const std::shared_ptr<grpc::Channel>& channel, Rpc rpc) {
  rpc.method.insert(0, "/lockstep.v1.");
  return (new Reactor(std::move(rpc)))->Start(channel);
}

}  // namespace lockstep::http
