#include <thread>

#include "base/log.h"
#include "server/api/address.h"
#include "server/cluster/stream_link.h"

namespace lockstep {
namespace {

using internal::RankMessage;

class FollowerLinks final : public RankLinks {
 public:
  FollowerLinks(const RankOptions& options, Events events)
      : options_(options), events_(std::move(events)) {}

  ~FollowerLinks() override {
    if (link_ != nullptr) link_->End();
    call_.TryCancel();
  }

  int port() const override { return options_.master_port; }

  absl::StatusOr<std::vector<std::shared_ptr<Link>>> Join() override {
    const std::string address = JoinAddress(options_.master_address, port());
    grpc::ChannelArguments arguments;
    for (const auto& [name, value] : kChannelArguments) arguments.SetInt(name, value);
    channel_ = grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
    if (options_.local_rank == 0) LogInfo("waiting for rank 0 at %s", address);
    if (!channel_->WaitForConnected(std::chrono::system_clock::now() + kJoinTime)) {
      return absl::UnavailableError(
          absl::StrFormat("rank 0 has not been at %s for %d minutes", address, kJoinTime.count()));
    }
    stub_ = internal::Ranks::NewStub(channel_);
    stream_ = stub_->Link(&call_);
    RankMessage message;
    internal::Hello& hello = *message.mutable_hello();
    hello.set_rank(options_.rank());
    hello.set_expert_parallel_size(options_.layout().ep);
    hello.set_tensor_parallel_size(options_.tensor_parallel);
    hello.set_nodes(options_.nodes);
    if (!stream_->Write(message) || !stream_->Read(&message)) {
      return absl::UnavailableError(
          absl::StrCat("joining at ", address, ": ", stream_->Finish().error_message()));
    }
    link_ = std::make_shared<StreamLink>(0, *stream_);
    pump_ = std::jthread([this] { link_->Pump(*stream_, events_); });
    return std::vector<std::shared_ptr<Link>>{link_};
  }

  void Drain() override {
    RankMessage message;
    message.set_drain(true);
    link_->Write(message);
  }

 private:
  const RankOptions& options_;
  const Events events_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<internal::Ranks::Stub> stub_;
  grpc::ClientContext call_;
  std::unique_ptr<grpc::ClientReaderWriter<RankMessage, RankMessage>> stream_;
  std::shared_ptr<StreamLink> link_;
  std::jthread pump_;
};

}  // namespace

std::unique_ptr<RankLinks> RankLinks::OfFollower(const RankOptions& options, Events events) {
  return std::make_unique<FollowerLinks>(options, std::move(events));
}

}  // namespace lockstep
