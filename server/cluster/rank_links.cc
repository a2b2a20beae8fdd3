#include "server/cluster/rank_links.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <deque>

#include "base/log.h"
#include "base/mutex.h"
#include "lockstep/internal/ranks.grpc.pb.h"
#include "server/api/address.h"

namespace lockstep {
namespace {

using internal::RankMessage;

constexpr std::chrono::minutes kJoinTime(10);
// For the others to read that they should stop.
constexpr std::chrono::seconds kLastWordTime(2);
// A step's logits may be more than a protobuf message holds.
constexpr size_t kPartBytes = 1 << 20;
constexpr size_t kMostWaiting = 16;  // messages
constexpr std::pair<const char*, int> kChannelArguments[] = {
    {GRPC_ARG_KEEPALIVE_TIME_MS, 2000},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 12000},
    {"grpc.http2.ping_timeout_ms", 12000},  // It takes the place of the last from gRPC 1.59 on.
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
    {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000},
    {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
    {GRPC_ARG_ALLOW_REUSEPORT, 0}};

class StreamLink final : public Link {
 public:
  using Reader = grpc::internal::ReaderInterface<RankMessage>;
  using Writer = grpc::internal::WriterInterface<RankMessage>;

  StreamLink(int peer, Writer& writer) : peer_(peer), writer_(&writer) {}

  // Reads until the stream ends. It is not used afterwards.
  void Pump(Reader& reader, const RankLinks::Events& events) {
    std::string bytes;
    for (RankMessage message; reader.Read(&message);) {
      if (message.drain()) events.drain();
      bytes += message.has_data() ? message.data() : message.part();
      if (!message.has_data()) continue;
      const MutexLock lock(mutex_);
      changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return inbox_.size() < kMostWaiting || ended_;
      });
      inbox_.push_back(std::exchange(bytes, {}));
      changed_.NotifyAll();
    }
    End();
    events.lost(Lost());
    const MutexLock lock(write_mutex_);
    writer_ = nullptr;
  }

  void End() {
    const MutexLock lock(mutex_);
    ended_ = true;
    changed_.NotifyAll();
  }

  void Write(const RankMessage& message) {
    const MutexLock lock(write_mutex_);
    if (writer_ != nullptr) writer_->Write(message);
  }

  void Send(const std::string& bytes) override {
    RankMessage message;
    size_t sent = 0;
    for (; bytes.size() - sent > kPartBytes; sent += kPartBytes) {
      message.set_part(bytes.data() + sent, kPartBytes);
      Write(message);
    }
    message.set_data(bytes.data() + sent, bytes.size() - sent);
    Write(message);
  }

  absl::StatusOr<std::string> Receive() override {
    const MutexLock lock(mutex_);
    changed_.Wait(
        mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !inbox_.empty() || ended_; });
    if (inbox_.empty()) return Lost();
    std::string bytes = std::move(inbox_.front());
    inbox_.pop_front();
    changed_.NotifyAll();
    return bytes;
  }

 private:
  absl::Status Lost() const {
    return absl::UnavailableError(absl::StrCat("rank ", peer_, " has ended or does not answer"));
  }

  const int peer_;
  Mutex write_mutex_;
  Writer* writer_ ABSL_GUARDED_BY(write_mutex_);
  Mutex mutex_;
  std::deque<std::string> inbox_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar changed_;
};

class LeaderLinks final : public RankLinks, internal::Ranks::Service {
 public:
  LeaderLinks(const RankOptions& options, Events events)
      : options_(options), events_(std::move(events)), links_(*options.size - 1) {}

  ~LeaderLinks() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kLastWordTime);
  }

  absl::Status Listen() {
    const int port = options_.nodes > 1 ? options_.master_port : 0;
    const std::string address = JoinAddress(options_.master_address, port);
    LS_RETURN_IF_ERROR(
        CheckCanListen(options_.master_address, port, "--master-addr", "--master-port"));
    grpc::ServerBuilder builder;
    for (const auto& [name, value] : kChannelArguments) builder.AddChannelArgument(name, value);
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(this).BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("cannot listen on " + address);
    if (options_.nodes > 1) {
      LogInfo("waiting on %s for the other hosts", JoinAddress(options_.master_address, port_));
    }
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  absl::StatusOr<std::vector<std::shared_ptr<lockstep::Link>>> Join() override {
    const MutexLock lock(mutex_);
    joined_.WaitFor(mutex_, kJoinTime, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return std::ranges::count(links_, nullptr) == 0 || !refusal_.ok();
    });
    LS_RETURN_IF_ERROR(refusal_);
    const auto missing = std::ranges::find(links_, nullptr);
    if (missing == links_.end()) return links_;
    return absl::UnavailableError(absl::StrFormat("rank %d has not joined in %d minutes",
                                                  missing - links_.begin() + 1, kJoinTime.count()));
  }

  void Drain() override { events_.drain(); }

 private:
  grpc::Status Link(grpc::ServerContext*,
                    grpc::ServerReaderWriter<RankMessage, RankMessage>* stream) override {
    RankMessage first;
    if (!stream->Read(&first) || !first.has_hello()) return {grpc::INVALID_ARGUMENT, "no hello"};
    const auto link = std::make_shared<StreamLink>(first.hello().rank(), *stream);
    {
      const MutexLock lock(mutex_);
      const absl::Status refusal = Check(first.hello());
      joined_.NotifyOne();
      refusal_.Update(refusal);  // It counts only while Join waits.
      if (!refusal.ok()) return {grpc::INVALID_ARGUMENT, std::string(refusal.message())};
      link->Write({});
      links_[first.hello().rank() - 1] = link;
    }
    link->Pump(*stream, events_);
    return grpc::Status::OK;
  }

  absl::Status Check(const internal::Hello& hello) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const auto& [flag, theirs, ours] :
         {std::tuple{"--expert-parallel-size", hello.ranks(), *options_.size},
          {"--nnodes", hello.nodes(), options_.nodes}}) {
      if (theirs == ours) continue;
      return Invalid("the ranks differ in %s: rank %d has %d, and rank 0 has %d", flag,
                     hello.rank(), theirs, ours);
    }
    if (hello.rank() > 0 && hello.rank() < hello.ranks() && links_[hello.rank() - 1] == nullptr) {
      return absl::OkStatus();
    }
    return Invalid("there is a rank %d already; each host needs its own --node-rank", hello.rank());
  }

  const RankOptions& options_;
  const Events events_;
  int port_ = 0;
  Mutex mutex_;
  std::vector<std::shared_ptr<lockstep::Link>> links_ ABSL_GUARDED_BY(mutex_);
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  CondVar joined_;
  std::unique_ptr<grpc::Server> server_;
};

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
    hello.set_ranks(*options_.size);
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

absl::StatusOr<std::unique_ptr<RankLinks>> RankLinks::Open(const RankOptions& options,
                                                           Events events) {
  if (options.rank() > 0) return std::make_unique<FollowerLinks>(options, std::move(events));
  auto leader = std::make_unique<LeaderLinks>(options, std::move(events));
  LS_RETURN_IF_ERROR(leader->Listen());
  return leader;
}

}  // namespace lockstep
