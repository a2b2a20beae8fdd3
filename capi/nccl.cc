#include <algorithm>

#include "base/status.h"
#include "capi/internal.h"

struct lockstep_nccl {  // NOLINT(readability-identifier-naming)
  lockstep_device* device;
  std::unique_ptr<lockstep::NcclGroup> group ABSL_PT_GUARDED_BY(device->mutex);
};

namespace lockstep::capi {

static_assert(LOCKSTEP_NCCL_ID_BYTES == kNcclIdBytes);

extern "C" {

int lockstep_nccl_id(lockstep_device* device, char id[LOCKSTEP_NCCL_ID_BYTES]) {
  return Guard([&]() -> absl::Status {
    const MutexLock lock(device->mutex);
    LS_ASSIGN_OR_RETURN(Interconnect * nccl, device->backend->interconnect());
    LS_ASSIGN_OR_RETURN(const std::string made, nccl->NewNcclId());
    std::ranges::copy(made, id);
    return absl::OkStatus();
  });
}

int lockstep_nccl_open(lockstep_device* device, const char id[LOCKSTEP_NCCL_ID_BYTES],
                       int32_t world_size, int32_t seconds, int (*give_up)(),
                       lockstep_nccl** group) {
  return Guard([&]() -> absl::Status {
    const MutexLock lock(device->mutex);
    NcclOptions options{{id, kNcclIdBytes}, 0, world_size, std::chrono::seconds(seconds)};
    if (give_up != nullptr) options.give_up = give_up;
    LS_ASSIGN_OR_RETURN(Interconnect * nccl, device->backend->interconnect());
    LS_ASSIGN_OR_RETURN(auto joined, nccl->JoinNccl(options));
    *group = new lockstep_nccl{device, std::move(joined)};
    return absl::OkStatus();
  });
}

int lockstep_nccl_broadcast(lockstep_nccl* group, void* data, int64_t bytes) {
  return Guard([&] {
    const MutexLock lock(group->device->mutex);
    return group->group->Broadcast(data, bytes, Element::kByte);
  });
}

void lockstep_nccl_close(lockstep_nccl* group) {
  const MutexLock lock(group->device->mutex);
  delete group;
}

}  // extern "C"
}  // namespace lockstep::capi
