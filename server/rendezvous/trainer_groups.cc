#include "server/rendezvous/trainer_groups.h"

#include <optional>

#include "base/status.h"
#include "server/rendezvous/pickled_id.h"

namespace lockstep {
namespace {

using Rendezvous = GroupInvitation::Rendezvous;

constexpr int kMostRanks = 1 << 16;
constexpr size_t kMostNameBytes = 256;
constexpr size_t kMostValueBytes = 1024;
constexpr int kTorchRanksPerRoot = 128;
// A trainer opens its store just after it has asked us to join.
constexpr std::chrono::seconds kTimeToRefuse(5);

// The first object that StatelessProcessGroup.broadcast_obj sends from rank 0.
constexpr const char* kVllmKey = "broadcast_from/0/0";

// ProcessGroupNCCL numbers its communicators from 0. It sees the store through three PrefixStores,
// each of which adds a slash: the trainer's "NAME", and torch's "NAME/" and "cuda/".
std::string TorchKey(const std::string& name) { return absl::StrCat(name, "/", name, "//cuda//0"); }

absl::Status CheckInvitation(const GroupInvitation& invitation, const Worker& worker) {
  if (invitation.name.size() > kMostNameBytes) {
    return Invalid("group_name has %d bytes; the limit is %d", invitation.name.size(),
                   kMostNameBytes);
  }
  if (invitation.rendezvous == Rendezvous::kTorchStore && invitation.name.empty()) {
    return Invalid("group_name is empty; a torch process group's keys begin with its name");
  }
  const int first = invitation.first_rank, size = invitation.world_size;
  const int ranks = worker.model().layout.size();
  if (first < 1 || size > kMostRanks || int64_t{first} + ranks > size) {
    return Invalid(
        "rank_offset is %d and world_size %d; the trainer is rank 0, this daemon has %d, and "
        "the limit is %d",
        first, size, ranks, kMostRanks);
  }
  return worker.backend().CheckNccl();
}

absl::StatusOr<std::unique_ptr<TcpStore>> Enter(const GroupInvitation& invitation, int ranks,
                                                const TcpStore::Patience& patience) {
  LS_ASSIGN_OR_RETURN(auto store, TcpStore::Connect(invitation.host, invitation.port, patience));
  LS_RETURN_IF_ERROR(store->CountWorkers(ranks, patience));
  return store;
}

absl::StatusOr<std::string> ReadVllmId(TcpStore& store, const TcpStore::Patience& patience) {
  LS_ASSIGN_OR_RETURN(const std::string pickle, store.Get(kVllmKey, kMostValueBytes, patience));
  if (const std::optional<std::string> id = IdFromPickle(pickle)) return *id;
  return absl::FailedPreconditionError(absl::StrCat(
      "the TCPStore's key ", Quoted(kVllmKey), " does not hold vLLM's pickle of an ncclUniqueId"));
}

}  // namespace

absl::StatusOr<std::string> TrainerGroups::Join(const GroupInvitation& invitation,
                                                const Worker& worker, Controller& controller,
                                                const Controller::Abandoned& abandoned) {
  const int ranks = worker.model().layout.size();
  const bool lazy = invitation.rendezvous == Rendezvous::kTorchStore;
  if (absl::Status refusal = CheckInvitation(invitation, worker); !refusal.ok()) {
    // The trainer reads our answer only once its store has counted us. vLLM's would go on to wait
    // in NCCL, which unlike the store has no timeout.
    if (lazy) Enter(invitation, ranks, {kTimeToRefuse, abandoned}).IgnoreError();
    return refusal;
  }

  command::JoinBroadcast join{.name = invitation.name,
                              .id = invitation.id,
                              .first_rank = invitation.first_rank,
                              .world_size = invitation.world_size,
                              .timeout = timeout_,
                              .warm_up = !lazy};
  if (invitation.rendezvous != Rendezvous::kUniqueId) {
    const TcpStore::Patience patience{timeout_, abandoned};
    LS_ASSIGN_OR_RETURN(auto store, Enter(invitation, ranks, patience));
    if (lazy) {
      const MutexLock lock(mutex_);
      LS_RETURN_IF_ERROR(CheckRoomForGroup(pending_, join.name));
      pending_[invitation.name] = {std::move(store), join};
      return "";
    }
    LS_ASSIGN_OR_RETURN(join.id, ReadVllmId(*store, patience));
  }
  const auto work = [&](Executor& executor) {
    Take(join.name);
    return executor.JoinBroadcast(join);
  };
  LS_RETURN_IF_ERROR(controller.Maintain(work, abandoned));
  return join.id;
}

absl::Status TrainerGroups::Complete(const std::string& name, Executor& executor,
                                     const Controller::Abandoned& abandoned) {
  Pending pending = Take(name);
  if (pending.store == nullptr) return absl::OkStatus();
  absl::StatusOr<std::string> id =
      pending.store->Get(TorchKey(name), kNcclIdBytes, {timeout_, abandoned});
  if (id.ok()) {
    pending.join.id = *std::move(id);
    return executor.JoinBroadcast(pending.join);
  }
  executor.LeaveBroadcast(name);  // An earlier group of that name has been replaced.
  if (absl::IsDeadlineExceeded(id.status()) && pending.join.world_size > kTorchRanksPerRoot) {
    return absl::DeadlineExceededError(absl::StrCat(
        id.status().message(), "; set the trainer's TORCH_NCCL_RANKS_PER_ROOT to at least ",
        pending.join.world_size, ", so that the group has one unique id"));
  }
  return id.status();
}

absl::Status TrainerGroups::Leave(const std::string& name, Controller& controller,
                                  const Controller::Abandoned& abandoned) {
  const auto work = [&](Executor& executor) {
    Take(name);
    executor.LeaveBroadcast(name);
    return absl::OkStatus();
  };
  return controller.Maintain(work, abandoned);
}

TrainerGroups::Pending TrainerGroups::Take(const std::string& name) {
  const MutexLock lock(mutex_);
  auto entry = pending_.extract(name);
  return entry.empty() ? Pending() : std::move(entry.mapped());
}

}  // namespace lockstep
