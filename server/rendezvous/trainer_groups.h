// Joins the NCCL groups in which trainers broadcast weights, by whichever rendezvous each uses.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "runtime/control/controller.h"
#include "server/rendezvous/tcp_store.h"

namespace lockstep {

// JoinBroadcastRequest in control.proto says what the fields mean.
struct GroupInvitation {
  enum class Rendezvous : uint8_t { kUniqueId, kVllmStore, kTorchStore };

  std::string name;
  Rendezvous rendezvous = Rendezvous::kUniqueId;
  std::string id;    // for kUniqueId
  std::string host;  // for the others, as is the next
  int port = 0;
  int first_rank = 0;
  int world_size = 0;
};

// Thread-safe.
class TrainerGroups {
 public:
  // `timeout` bounds each wait for a trainer.
  explicit TrainerGroups(std::chrono::seconds timeout) : timeout_(timeout) {}

  // Generation goes on while it waits for a store. Returns the group's unique id, or an empty one
  // for a torch process group, which makes its id at its first broadcast.
  absl::StatusOr<std::string> Join(const GroupInvitation& invitation, const Worker& worker,
                                   Controller& controller, const Controller::Abandoned& abandoned);
  // For a Controller::Writer, before it receives broadcasts: finishes joining a torch process
  // group.
  absl::Status Complete(const std::string& name, Executor& executor,
                        const Controller::Abandoned& abandoned);
  absl::Status Leave(const std::string& name, Controller& controller,
                     const Controller::Abandoned& abandoned);

 private:
  // A torch process group that has counted us, and has not broadcast yet.
  struct Pending {
    std::unique_ptr<TcpStore> store;
    command::JoinBroadcast join;  // all but the id
  };

  // Its store is null if there is none.
  Pending Take(const std::string& name);

  const std::chrono::seconds timeout_;
  Mutex mutex_;
  std::map<std::string, Pending> pending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
