#include "runtime/weights/resident_update.h"

#include <algorithm>

#include "base/log.h"
#include "runtime/weights/device_relay.h"
#include "runtime/weights/load.h"

namespace lockstep {
namespace {

const std::byte* AddressOf(const TensorSource& source, const LoadPlan::Range& range) {
  const std::byte* start = range.tensor != nullptr ? source.DeviceAddress(*range.tensor) : nullptr;
  return start != nullptr ? start + range.offset : nullptr;
}

}  // namespace

bool IsOnDevice(const TensorSource& source) {
  return std::ranges::any_of(source.tensors(), [&](const auto& entry) {
    return source.DeviceAddress(entry.second) != nullptr;
  });
}

std::optional<absl::StatusOr<bool>> CompareOnDevice(const TensorSource& source,
                                                    DeviceLoader& loader, const LoadPlan::Range& a,
                                                    const LoadPlan::Range& b) {
  const std::byte *one = AddressOf(source, a), *other = AddressOf(source, b);
  if (one == nullptr || other == nullptr) return std::nullopt;
  return loader.Equal(one, other, a.bytes);
}

ResidentUpdate::ResidentUpdate(const TensorSource& source, LoadPlan& plan, DeviceLoader* loader)
    : source_(source), plan_(plan), loader_(loader) {
  if (loader == nullptr) return;
  for (const LoadPlan::Read& read : std::exchange(plan.reads, {})) {
    const ResidentRead resident{read, AddressOf(source, read.values),
                                AddressOf(source, read.scales)};
    const bool whole =
        resident.values != nullptr && (resident.scales != nullptr) == read.quantized();
    if (whole && loader->Takes(read.slot)) {
      reads_.push_back(resident);
    } else {
      plan.reads.push_back(read);
    }
  }
}

absl::Status ResidentUpdate::Check() {
  if (reads_.empty()) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(digests_, loader_->Check(source_.tensors(), reads_));
  return absl::OkStatus();
}

absl::Status ResidentUpdate::Write(Group& group, Collectives* collectives) {
  LS_ASSIGN_OR_RETURN(const bool relayed, RelayOnDevice(group, collectives, loader_, reads_));
  if (!relayed) {
    LogWarning("this update goes through the host, since a rank cannot take it on its GPU");
    for (const ResidentRead& resident : reads_) plan_.reads.push_back(resident.read);
  }
  if (!relayed || reads_.empty()) return absl::OkStatus();
  WeightCopies copies;
  for (size_t i = 0; i < reads_.size(); ++i) {
    loader_->store().Wrote(reads_[i].read.slot, digests_[i].digest);
    loader_->AddCopies(reads_[i], copies);
  }
  loader_->Copy(copies);
  return absl::OkStatus();
}

absl::Status ResidentUpdate::Confirm() {
  if (reads_.empty()) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(const std::vector<MatrixDigest> now, loader_->Digest(reads_));
  const auto changed = std::ranges::mismatch(now, digests_).in1;
  if (changed == now.end()) return absl::OkStatus();
  return ChangedWhileRead(reads_[changed - now.begin()].read);
}

}  // namespace lockstep
