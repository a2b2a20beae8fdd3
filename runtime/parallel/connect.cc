#include "runtime/parallel/connect.h"

#include "runtime/parallel/gloo_collectives.h"

namespace lockstep {
namespace {

// NCCL takes a while to find its way over a large group.
constexpr std::chrono::seconds kNcclStartTime(180);

absl::StatusOr<std::unique_ptr<Collectives>> ConnectNccl(Group& group, Backend& backend) {
  LS_ASSIGN_OR_RETURN(Interconnect * interconnect, backend.interconnect());
  // Each makes one, so that a rank without NCCL says so before the others wait for it.
  const absl::StatusOr<std::string> id = interconnect->NewNcclId();
  LS_RETURN_IF_ERROR(group.Agree(id.status()));
  LS_ASSIGN_OR_RETURN(const std::vector<std::string> ids, group.AllGather(*id));

  const auto watch = group.options().watchdog->Watch(kNcclStartTime);
  LS_ASSIGN_OR_RETURN(std::unique_ptr<Collectives> nccl,
                      interconnect->JoinNccl({.id = ids[0],
                                              .rank = group.rank(),
                                              .size = group.size(),
                                              .timeout = kNcclStartTime,
                                              .for_graphs = true}));
  // NCCL connects two ranks when they first exchange, and takes memory for it. That must come
  // before the KV cache takes what is left, and outside the timeout of a step.
  constexpr size_t kBytes = 1 << 20;
  LS_ASSIGN_OR_RETURN(const Buffer buffer, backend.device().Allocate(kBytes * (group.size() + 1)));
  std::vector<Transfer> sends, receives;
  for (int peer = 0; peer < group.size(); ++peer) {
    sends.push_back({peer, buffer.get(), kBytes});
    receives.push_back({peer, static_cast<char*>(buffer.get()) + kBytes * (peer + 1), kBytes});
  }
  nccl->Exchange(sends, receives);
  LS_RETURN_IF_ERROR(backend.device().Synchronize());
  LS_RETURN_IF_ERROR(nccl->Fault());
  return nccl;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> Connect(Group& group, Backend& backend) {
  return backend.device().Memory() ? ConnectNccl(group, backend) : ConnectGloo(group);
}

}  // namespace lockstep
