#include "server/cluster/cluster.h"

#include "base/log.h"
#include "server/api/address.h"

namespace lockstep {
namespace {

// In this time a rank that is still able to gives its own, better reason.
constexpr std::chrono::seconds kFailingTime(3);
constexpr std::chrono::seconds kLeavingTime(25);
constexpr std::chrono::seconds kPartingTime(10);

}  // namespace

Cluster::Cluster(const ServerOptions& options, std::function<void()> on_drain)
    : options_(options),
      on_drain_(std::move(on_drain)),
      children_(std::bind_front(&Cluster::Fail, this)) {}

Cluster::~Cluster() {
  MutexLock lock(mutex_);
  // A rank that failed for the same reason as this one has a moment to say so.
  const std::chrono::seconds grace = parting_ ? kPartingTime : std::chrono::seconds(1);
  over_ = true;
  changed_.NotifyOne();
  lock.Unlock();
  last_resort_ = {};
  children_.End(grace);
}

absl::StatusOr<std::shared_ptr<Group>> Cluster::Join() {
  const RankOptions& ranks = options_.ranks;
  if (!ranks.exchanges()) return std::make_shared<Group>();
  last_resort_ = std::jthread([this] { EndInTime(); });

  const RankLinks::Events events{std::bind_front(&Cluster::Fail, this), on_drain_};
  LS_ASSIGN_OR_RETURN(links_, ranks.rank() == 0 ? RankLinks::OfLeader(ranks, events)
                                                : RankLinks::OfFollower(ranks, events));
  for (int local = 1; ranks.local_rank == 0 && local < ranks.per_node(); ++local) {
    std::vector<std::string> arguments = options_.arguments;
    arguments.push_back(absl::StrCat("--local-rank=", local));
    arguments.push_back(absl::StrCat("--master-port=", links_->port()));
    LS_RETURN_IF_ERROR(children_.Start(ranks.rank() + local, std::move(arguments)));
  }

  Group::Options group{.layout = ranks.layout(),
                       .timeout = std::chrono::seconds(ranks.timeout_seconds)};
  LS_ASSIGN_OR_RETURN(group.links, links_->Join());
  LS_ASSIGN_OR_RETURN(group.address, OwnAddressTowards(ranks.master_address, "--master-addr"));
  group.watchdog = std::make_shared<Watchdog>([this] {
    Fail(absl::UnavailableError("a step or a read has stalled (see --collective-timeout-seconds)"));
  });
  return std::make_shared<Group>(std::move(group));
}

void Cluster::SetOnFault(OnFault on_fault) {
  const MutexLock lock(mutex_);
  on_fault_ = std::move(on_fault);
}

void Cluster::EndInTime() {
  MutexLock lock(mutex_);
  const auto ending = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return Failed() || leaving_ || over_;
  };
  const auto failed = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return Failed() || over_; };
  const auto parted = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return parting_ || over_; };
  changed_.Wait(mutex_, ending);
  const auto deadline = std::chrono::steady_clock::now() + kLeavingTime;
  while (!over_ && changed_.WaitUntil(mutex_, deadline, failed)) {
    if (!changed_.WaitFor(mutex_, kFailingTime, parted)) break;
  }
  if (over_) return;
  LogError("%s", Failed() ? fault_.message() : "the ranks did not stop in time");
  lock.Unlock();
  children_.End();
  std::_Exit(1);
}

absl::Status Cluster::fault() {
  const MutexLock lock(mutex_);
  return fault_;
}

void Cluster::Leave() {
  const MutexLock lock(mutex_);
  leaving_ = true;
  changed_.NotifyOne();
}

void Cluster::Part() {
  const MutexLock lock(mutex_);
  leaving_ = parting_ = true;
  changed_.NotifyOne();
}

void Cluster::Fail(const absl::Status& fault) {
  const MutexLock lock(mutex_);
  if (!fault_.ok() || parting_) return;
  fault_ = fault;
  if (on_fault_) on_fault_(fault);
  changed_.NotifyOne();
}

}  // namespace lockstep
