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
  last_resort_ = {};
  // A rank that failed for the same reason as this one has a moment to say so.
  children_.End(parting_ ? kPartingTime : std::chrono::seconds(1));
}

absl::StatusOr<std::shared_ptr<Group>> Cluster::Join() {
  const RankOptions& ranks = options_.ranks;
  if (!ranks.size) return std::make_shared<Group>();
  last_resort_ = std::jthread([this](const std::stop_token& stop) { EndInTime(stop); });

  LS_ASSIGN_OR_RETURN(links_,
                      RankLinks::Open(ranks, {std::bind_front(&Cluster::Fail, this), on_drain_}));
  for (int local = 1; ranks.local_rank == 0 && local < ranks.per_node(); ++local) {
    std::vector<std::string> arguments = options_.arguments;
    arguments.push_back(absl::StrCat("--local-rank=", local));
    arguments.push_back(absl::StrCat("--master-port=", links_->port()));
    LS_RETURN_IF_ERROR(children_.Start(ranks.rank() + local, std::move(arguments)));
  }

  Group::Options group{.rank = ranks.rank(),
                       .size = *ranks.size,
                       .timeout = std::chrono::seconds(ranks.timeout_seconds)};
  LS_ASSIGN_OR_RETURN(group.links, links_->Join());
  LS_ASSIGN_OR_RETURN(group.address, OwnAddressTowards(ranks.master_address, "--master-addr"));
  group.watchdog = std::make_shared<Watchdog>([this] {
    Fail(absl::UnavailableError("a step or a read has stalled (see --collective-timeout-seconds)"));
  });
  return std::make_shared<Group>(std::move(group));
}

void Cluster::SetOnFault(OnFault on_fault) {
  const std::lock_guard lock(mutex_);
  on_fault_ = std::move(on_fault);
}

void Cluster::EndInTime(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto failed = [&] { return !fault_.ok() && !parting_; };
  changed_.wait(lock, stop, [&] { return failed() || leaving_; });
  for (const auto deadline = std::chrono::steady_clock::now() + kLeavingTime;
       changed_.wait_until(lock, stop, deadline, failed);) {
    if (!changed_.wait_for(lock, stop, kFailingTime, [&] { return parting_; })) break;
  }
  if (stop.stop_requested()) return;
  LogError("%s", failed() ? fault_.message() : "the ranks did not stop in time");
  lock.unlock();
  children_.End();
  std::_Exit(1);
}

absl::Status Cluster::fault() {
  const std::lock_guard lock(mutex_);
  return fault_;
}

void Cluster::Leave() {
  const std::lock_guard lock(mutex_);
  leaving_ = true;
  changed_.notify_one();
}

void Cluster::Part() {
  const std::lock_guard lock(mutex_);
  leaving_ = parting_ = true;
  changed_.notify_one();
}

void Cluster::Fail(const absl::Status& fault) {
  const std::lock_guard lock(mutex_);
  if (!fault_.ok() || parting_) return;
  fault_ = fault;
  if (on_fault_) on_fault_(fault);
  changed_.notify_one();
}

}  // namespace lockstep
