// How a worker checks a weight update and writes it, in step with the other ranks.
#include <algorithm>

#include "runtime/executor/worker.h"
#include "runtime/weights/broadcast_source.h"
#include "runtime/weights/relay.h"
#include "runtime/weights/tensor_match.h"

namespace lockstep {
namespace {

absl::Status LoadOwnShare(const PlannedSource& checked, WeightStore& weights) {
  return Load(*checked.source, checked.plan, weights, [](int64_t, int64_t) {});
}

}  // namespace

absl::Status Worker::CheckUpdate(const TensorSource& given, const WriteRules& rules,
                                 bool will_relay, PlannedSource& checked) {
  if (model_.mapping != nullptr) {
    // A tensor with a problem has no size to plan with.
    LS_RETURN_IF_ERROR(rules.problems.status());
    using enum Mapping::Occasion;
    LS_ASSIGN_OR_RETURN(
        checked.mapped,
        model_.mapping->Apply(given, table(), rules.partial ? kPartialUpdate : kUpdate));
  }
  checked.source = checked.mapped != nullptr ? checked.mapped.get() : &given;
  // Loading skips any later layer, so that a config can cut a model short. Here one would mean that
  // the trainer has another model, or numbers its layers from elsewhere.
  TensorProblems problems = rules.problems;
  const ModelSpec& spec = model_.spec;
  const size_t known_layers = spec.num_layers() + spec.mtp_layers.value_or(spec.mtp ? 1 : 0);
  for (const auto& [name, tensor] : checked.source->tensors()) {
    const std::string plain = WithoutWrappers(name);
    if (!plain.starts_with("mtp.") && IsPastTheLastLayer(plain, known_layers)) {
      problems.Add(name, "past the last layer of config.json");
    }
  }
  LS_ASSIGN_OR_RETURN(checked.plan,
                      PlanLoad(*checked.source, table(), rules.partial, std::move(problems)));
  if (rules.admit) LS_RETURN_IF_ERROR(rules.admit(checked.plan));
  return Scan(*checked.source, checked.plan, *weights_, will_relay,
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
    return WriteOnAllRanks(absl::OkStatus(), [&] { return LoadRelayed(*group_, *weights_); });
  }
  PlannedSource checked;
  const auto check = [&] { return CheckUpdate(*source, rules, /*will_relay=*/true, checked); };
  return WriteOnAllRanks(group_->Watched(check), [&] {
    if (group_->size() == 1) return LoadOwnShare(checked, *weights_);
    return LoadAndRelay(*group_, *checked.source, checked.plan, *weights_);
  });
}

absl::Status Worker::WriteFromDisk(const std::string& folder, const WriteRules& rules) {
  std::unique_ptr<Checkpoint> checkpoint;
  PlannedSource checked;
  const auto check = [&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(checkpoint, Checkpoint::Open(folder));
    LS_RETURN_IF_ERROR(CheckFolderConfig(model_, folder));
    return CheckUpdate(*checkpoint, rules, /*will_relay=*/false, checked);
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
  auto source = OpenBroadcast(device(), *trainer->second.group, std::move(tensors), update.packing);
  absl::Status usable = group_->Agree(source.status());
  PlannedSource checked;
  const absl::Status planned =
      usable.ok() ? CheckUpdate(**source, rules, /*will_relay=*/false, checked) : usable;
  absl::Status written = WriteOnAllRanks(planned, [&] {
    absl::Status status = LoadOwnShare(checked, *weights_);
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
