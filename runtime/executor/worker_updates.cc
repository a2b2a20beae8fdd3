// How a worker checks a weight update and writes it, in step with the other ranks.
#include <algorithm>

#include "base/log.h"
#include "runtime/executor/worker.h"
#include "runtime/weights/broadcast_load.h"
#include "runtime/weights/copier_check.h"
#include "runtime/weights/device_relay.h"
#include "runtime/weights/relay.h"
#include "runtime/weights/resident_update.h"
#include "runtime/weights/tensor_match.h"

namespace lockstep {
namespace {

absl::Status LoadOwnShare(const PlannedSource& checked, WeightStore& weights) {
  return Load(*checked.source, checked.plan, weights, [](int64_t, int64_t) {});
}

}  // namespace

std::optional<DeviceLoader> Worker::MakeDeviceLoader() {
  const absl::StatusOr<Interconnect*> interconnect = backend_->interconnect();
  if (!interconnect.ok()) return std::nullopt;
  WeightCopier& copier = (*interconnect)->copier();
  if (!copier_works_.has_value()) {
    const absl::StatusOr<bool> equal = CopierEqualsHost(device(), backend_->packer(), copier);
    if (!equal.ok()) {
      LogWarning("this update goes through the host: %s", equal.status().message());
      return std::nullopt;
    }
    copier_works_ = *equal;
    if (!*equal) {
      LogWarning("this GPU fails the self-check of weight copies, so updates go through the host");
    }
  }
  if (!*copier_works_) return std::nullopt;
  return DeviceLoader(device(), copier, *weights_);
}

absl::Status Worker::PlanUpdate(const TensorSource& given, const WriteRules& rules,
                                PlannedSource& planned, const CompareRanges& compare) {
  if (model_.mapping != nullptr) {
    // A tensor with a problem has no size to plan with.
    LS_RETURN_IF_ERROR(rules.problems.status());
    using enum Mapping::Occasion;
    LS_ASSIGN_OR_RETURN(
        planned.mapped,
        model_.mapping->Apply(given, table(), rules.partial ? kPartialUpdate : kUpdate));
  }
  planned.source = planned.mapped != nullptr ? planned.mapped.get() : &given;
  // Loading skips any later layer, so that a config can cut a model short. Here one would mean that
  // the trainer has another model, or numbers its layers from elsewhere.
  TensorProblems problems = rules.problems;
  const ModelSpec& spec = model_.spec;
  const size_t known_layers = spec.num_layers() + spec.mtp_layers.value_or(spec.mtp ? 1 : 0);
  for (const auto& [name, tensor] : planned.source->tensors()) {
    const std::string plain = WithoutWrappers(name);
    if (!plain.starts_with("mtp.") && IsPastTheLastLayer(plain, known_layers)) {
      problems.Add(name, "past the last layer of config.json");
    }
  }
  LS_ASSIGN_OR_RETURN(planned.plan, PlanLoad(*planned.source, table(), rules.partial,
                                             std::move(problems), compare));
  return rules.admit ? rules.admit(planned.plan) : absl::OkStatus();
}

absl::Status Worker::ScanUpdate(PlannedSource& planned, bool will_relay) {
  return Scan(*planned.source, planned.plan, *weights_, will_relay,
              [&](int64_t, int64_t) { group_->Progress(); });
}

absl::Status Worker::WriteOnAllRanks(const absl::Status& checked,
                                     const std::function<absl::Status()>& write) {
  const int64_t before = weights_->changes();
  absl::Status status = [&] {
    LS_RETURN_IF_ERROR(group_->Agree(checked));
    LS_RETURN_IF_ERROR(group_->Agree(weights_->Restore()));
    absl::Status written = write();
    written.Update(device().Synchronize());
    return group_->Agree(written);
  }();
  const auto changes = group_->AllGather(weights_->changes() - before);
  if (!changes.ok() || std::ranges::max(*changes) > 0) ++cache_epoch_;
  status.Update(changes.status());
  return status;
}

absl::Status Worker::WriteRelayed(const TensorSource* source, const WriteRules& rules) {
  if (source == nullptr) {
    return WriteOnAllRanks(absl::OkStatus(), [&] {
      absl::Status status =
          LoadRelayedOnDevice(*group_, collectives_.get(), [&] { return MakeDeviceLoader(); });
      status.Update(LoadRelayed(*group_, *weights_));
      return status;
    });
  }
  std::optional<DeviceLoader> loader = IsOnDevice(*source) ? MakeDeviceLoader() : std::nullopt;
  PlannedSource checked;
  std::optional<ResidentUpdate> resident;
  const auto check = [&] {
    // A mapping's tensors have no addresses, so the host reads them.
    const CompareRanges compare = [&](const LoadPlan::Range& a, const LoadPlan::Range& b) {
      return loader ? CompareOnDevice(*checked.source, *loader, a, b) : std::nullopt;
    };
    LS_RETURN_IF_ERROR(PlanUpdate(*source, rules, checked, compare));
    resident.emplace(*checked.source, checked.plan, loader ? &*loader : nullptr);
    LS_RETURN_IF_ERROR(resident->Check());
    return ScanUpdate(checked, /*will_relay=*/true);
  };
  return WriteOnAllRanks(group_->Watched(check), [&] {
    absl::Status status = resident->Write(*group_, collectives_.get());
    if (!status.ok()) checked.plan = {};  // The other ranks still wait for the relay's end.
    status.Update(group_->size() == 1
                      ? LoadOwnShare(checked, *weights_)
                      : LoadAndRelay(*group_, *checked.source, checked.plan, *weights_));
    return status.ok() ? resident->Confirm() : status;
  });
}

absl::Status Worker::WriteFromDisk(const std::string& folder, const WriteRules& rules) {
  std::unique_ptr<Checkpoint> checkpoint;
  const auto open = [&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(checkpoint, Checkpoint::Open(folder));
    return CheckFolderConfig(model_, folder);
  };
  // A rank may read only some rows of a tensor. It notices a file that changes after it has opened
  // it, so all open theirs before any reads.
  LS_RETURN_IF_ERROR(group_->Agree(group_->Watched(open)));
  PlannedSource checked;
  const auto check = [&] {
    LS_RETURN_IF_ERROR(PlanUpdate(*checkpoint, rules, checked));
    return ScanUpdate(checked, /*will_relay=*/false);
  };
  const auto write = [&] {
    return lockstep::Load(*checked.source, checked.plan, *weights_,
                          [&](int64_t, int64_t) { group_->Progress(); });
  };
  return WriteOnAllRanks(group_->Watched(check), [&] { return group_->Watched(write); });
}

absl::Status Worker::WriteBroadcast(const command::UpdateByBroadcast& update,
                                    const WriteRules& rules) {
  const auto trainer = trainers_.find(update.group);
  if (trainer == trainers_.end()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the daemon is in no NCCL group",
                     update.group.empty() ? "" : " named " + Quoted(update.group),
                     "; join it first, and again after a broadcast has failed"));
  }
  TensorMap tensors;
  for (const auto& [name, dtype, shape, bytes, offset] : update.tensors) {
    tensors[name] = {.dtype = dtype, .shape = shape, .bytes = bytes, .file_offset = offset};
  }
  auto source =
      BroadcastSource::Open(device(), *trainer->second.group, std::move(tensors), update.packing);
  absl::Status usable = group_->Agree(source.status());
  PlannedSource checked;
  const absl::Status planned = usable.ok() ? PlanUpdate(**source, rules, checked) : usable;
  absl::Status written = WriteOnAllRanks(planned, [&] {
    std::optional<DeviceLoader> loader =
        checked.mapped == nullptr ? MakeDeviceLoader() : std::nullopt;
    absl::Status status =
        loader ? LoadBroadcast(**source, checked.plan, *loader) : LoadOwnShare(checked, *weights_);
    status.Update((*source)->Finish());  // The other ranks may be waiting for this one.
    return status;
  });
  if (usable.ok()) usable = group_->Agree((*source)->Finish());
  if (!usable.ok()) trainers_.erase(trainer);
  return written;
}

absl::Status Worker::JoinBroadcast(const command::JoinBroadcast& join,
                                   std::function<bool()> give_up) {
  if (trainers_.contains(join.name) && TrainerId(join.name) == join.id) return absl::OkStatus();
  trainers_.erase(join.name);
  LS_RETURN_IF_ERROR(CheckRoomForGroup(trainers_, join.name));
  auto joined = [&]() -> absl::StatusOr<std::unique_ptr<NcclGroup>> {
    LS_ASSIGN_OR_RETURN(Interconnect* const interconnect, backend_->interconnect());
    return interconnect->JoinNccl({.id = join.id,
                                   .rank = join.first_rank + group_->rank(),
                                   .size = join.world_size,
                                   .timeout = join.timeout,
                                   .give_up = std::move(give_up),
                                   .warm_up = join.warm_up});
  }();
  LS_RETURN_IF_ERROR(group_->Agree(joined.status()));
  trainers_[join.name] = {join.id, *std::move(joined)};
  return absl::OkStatus();
}

std::string Worker::TrainerId(const std::string& name) const {
  const auto trainer = trainers_.find(name);
  return trainer != trainers_.end() ? trainer->second.id : "";
}

}  // namespace lockstep
