#include <algorithm>

#include "base/log.h"
#include "server/api/address.h"
#include "server/cluster/stream_link.h"

namespace lockstep {
namespace {

using internal::RankMessage;

// For the others to read that they should stop.
constexpr std::chrono::seconds kLastWordTime(2);

class LeaderLinks final : public RankLinks, internal::Ranks::Service {
 public:
  LeaderLinks(const RankOptions& options, Events events)
      : options_(options), events_(std::move(events)), links_(options.size() - 1) {}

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
         {std::tuple{"--expert-parallel-size", hello.expert_parallel_size(), options_.layout().ep},
          {"--tensor-parallel-size", hello.tensor_parallel_size(), options_.tensor_parallel},
          {"--nnodes", hello.nodes(), options_.nodes}}) {
      if (theirs == ours) continue;
      return Invalid("the ranks differ in %s: rank %d has %d, and rank 0 has %d", flag,
                     hello.rank(), theirs, ours);
    }
    if (hello.rank() > 0 && hello.rank() < options_.size() && links_[hello.rank() - 1] == nullptr) {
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

}  // namespace

absl::StatusOr<std::unique_ptr<RankLinks>> RankLinks::OfLeader(const RankOptions& options,
                                                               Events events) {
  auto links = std::make_unique<LeaderLinks>(options, std::move(events));
  LS_RETURN_IF_ERROR(links->Listen());
  return links;
}

}  // namespace lockstep
