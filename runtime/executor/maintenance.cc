#include "runtime/executor/maintenance.h"

#include <algorithm>

#include "runtime/executor/fingerprint.h"
#include "runtime/weights/broadcast_source.h"
#include "runtime/weights/relay.h"

namespace lockstep {
namespace {

// Unless the source is sequential, call it inside Group::Watched.
absl::Status Check(Model& model, const TensorSource& given, const WriteRules& rules,
                   bool will_relay, PlannedSource& checked) {
  const TensorTable& table = model.weights->table();
  if (model.mapping != nullptr) {
    // A tensor with a problem has no size to plan with.
    LS_RETURN_IF_ERROR(rules.problems.status());
    using enum Mapping::Occasion;
    LS_ASSIGN_OR_RETURN(
        checked.mapped,
        model.mapping->Apply(given, table, rules.partial ? kPartialUpdate : kUpdate));
  }
  checked.source = checked.mapped != nullptr ? checked.mapped.get() : &given;
  // Loading skips any later layer, so that a config can cut a model short. Here one would mean that
  // the trainer has another model, or numbers its layers from elsewhere.
  TensorProblems problems = rules.problems;
  const size_t known_layers = model.config.layers() + model.config.prediction_layers;
  for (const auto& [name, tensor] : checked.source->tensors()) {
    if (!name.starts_with("mtp.") && IsPastTheLastLayer(name, known_layers)) {
      problems.Add(name, "past the last layer of config.json");
    }
  }
  LS_ASSIGN_OR_RETURN(checked.plan,
                      PlanLoad(*checked.source, table, rules.partial, std::move(problems)));
  if (checked.plan.reads.empty()) return Invalid("the update holds none of the model's tensors");
  if (rules.admit) LS_RETURN_IF_ERROR(rules.admit(checked.plan));
  return Scan(*checked.source, checked.plan, *model.weights, will_relay,
              [&](int64_t, int64_t) { model.group->Progress(); });
}

absl::Status LoadOwnShare(Model& model, const PlannedSource& checked) {
  return Load(*checked.source, checked.plan, *model.weights, [](int64_t, int64_t) {});
}

// No rank writes unless all have `checked`, and it fails on all unless all have written.
absl::Status WriteOnAllRanks(Model& model, const absl::Status& checked,
                             const std::function<absl::Status()>& write) {
  Group& group = *model.group;
  WeightStore& store = *model.weights;
  const int64_t before = store.changes();
  absl::Status status = [&] {
    LS_RETURN_IF_ERROR(group.Agree(checked));
    LS_RETURN_IF_ERROR(group.Agree(store.Restore()));
    absl::Status written = write();
    written.Update(model.backend->device().Synchronize());
    return group.Agree(written);
  }();
  const auto changes = group.AllGather(store.changes() - before);
  if (!changes.ok() || std::ranges::max(*changes) > 0) ++model.cache_epoch;
  status.Update(changes.status());
  return status;
}

using ListedTensor = std::tuple<std::string, std::string, std::vector<int64_t>, int64_t, int64_t>;

std::vector<ListedTensor> List(const TensorMap& tensors) {
  std::vector<ListedTensor> list;
  for (const auto& [name, tensor] : tensors) {
    list.emplace_back(name, tensor.dtype, tensor.shape, tensor.bytes, tensor.file_offset);
  }
  return list;
}

TensorMap Unlist(const std::vector<ListedTensor>& list) {
  TensorMap tensors;
  for (const auto& [name, dtype, shape, bytes, offset] : list) {
    tensors[name] = {.dtype = dtype, .shape = shape, .bytes = bytes, .file_offset = offset};
  }
  return tensors;
}

}  // namespace

absl::Status WriteWeights(Model& model, const TensorSource& source, const WriteRules& rules) {
  model.group->Tell(Order::kUpdateByRelay);
  PlannedSource checked;
  const auto check = [&] { return Check(model, source, rules, /*will_relay=*/true, checked); };
  return WriteOnAllRanks(model, model.group->Watched(check), [&] {
    if (model.group->size() == 1) return LoadOwnShare(model, checked);
    return LoadAndRelay(*model.group, *checked.source, checked.plan, *model.weights);
  });
}

absl::Status WriteWeightsFromDisk(Model& model, const std::string& folder,
                                  const WriteRules& rules) {
  model.group->Tell(Order::kUpdateFromDisk, folder, rules.partial);
  Group& group = *model.group;
  std::unique_ptr<Checkpoint> checkpoint;
  PlannedSource checked;
  const auto check = [&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(checkpoint, Checkpoint::Open(folder));
    LS_RETURN_IF_ERROR(CheckFolderConfig(model, folder));
    return Check(model, *checkpoint, rules, /*will_relay=*/false, checked);
  };
  const auto write = [&] {
    return Load(*checked.source, checked.plan, *model.weights,
                [&](int64_t, int64_t) { group.Progress(); });
  };
  return WriteOnAllRanks(model, group.Watched(check), [&] { return group.Watched(write); });
}

absl::Status WriteWeightsByBroadcast(Model& model, const TensorMap& tensors, int64_t packed_bytes,
                                     const WriteRules& rules) {
  if (model.trainer == nullptr) {
    return absl::FailedPreconditionError("a broadcast needs JoinBroadcast first");
  }
  Group& group = *model.group;
  group.Tell(Order::kUpdateByBroadcast, List(tensors), packed_bytes, rules.partial);
  auto source = OpenBroadcast(*model.backend, *model.trainer, tensors, packed_bytes);
  absl::Status usable = group.Agree(source.status());
  PlannedSource checked;
  const absl::Status planned =
      usable.ok() ? Check(model, **source, rules, /*will_relay=*/false, checked) : usable;
  absl::Status written = WriteOnAllRanks(model, planned, [&] {
    absl::Status status = LoadOwnShare(model, checked);
    status.Update((*source)->Finish());  // The other ranks may be waiting for this one.
    return status;
  });
  if (usable.ok()) usable = group.Agree((*source)->Finish());
  if (!usable.ok()) model.trainer = nullptr;
  return written;
}

absl::StatusOr<std::string> HashWeights(Model& model) {
  model.group->Tell(Order::kHashWeights);
  return model.weights->Hash(*model.group);
}

absl::Status JoinBroadcast(Model& model, const std::string& id, int first_rank, int world_size,
                           std::chrono::seconds timeout) {
  if (model.trainer != nullptr && model.trainer_id == id) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(Interconnect * interconnect, model.backend->interconnect());
  Group& group = *model.group;
  group.Tell(Order::kJoinBroadcast, id, first_rank, world_size, timeout);
  model.trainer = nullptr;
  const auto give_up = [&model] { return model.abandoned && model.abandoned(); };
  auto joined =
      interconnect->JoinNccl({id, first_rank + group.rank(), world_size, timeout, give_up});
  LS_RETURN_IF_ERROR(group.Agree(joined.status()));
  model.trainer = *std::move(joined);
  model.trainer_id = id;
  return absl::OkStatus();
}

absl::Status Sleep(Model& model, bool discard_weights) {
  model.group->Tell(Order::kSleep, discard_weights);
  absl::Status status;
  if (discard_weights) {
    model.weights->Discard();
  } else {
    status = model.weights->Offload(*model.group);
  }
  if (status.ok()) {
    model.runner = nullptr;
    model.cache = KvCache();
    ++model.cache_epoch;
  }
  // The trainer may take every card's memory as soon as this returns.
  return model.group->Agree(status);
}

absl::Status Wake(Model& model) {
  if (model.runner != nullptr) return absl::OkStatus();
  model.group->Tell(Order::kWake);
  absl::Status status = model.group->Agree([&] {
    LS_RETURN_IF_ERROR(model.weights->Restore());
    if (model.cache.layers.empty()) LS_RETURN_IF_ERROR(model.MakeCache());
    LS_RETURN_IF_ERROR(model.MakeRunner());
    return model.backend->device().Synchronize();
  }());
  if (!status.ok()) model.runner = nullptr;
  return status;
}

absl::Status FollowMaintenance(Model& model, Order order, Message& arguments) {
  WriteRules rules;
  std::string text;
  if (order == Order::kUpdateByRelay) {
    const auto write = [&] { return LoadRelayed(*model.group, *model.weights); };
    WriteOnAllRanks(model, absl::OkStatus(), write).IgnoreError();
  } else if (order == Order::kUpdateFromDisk) {
    LS_RETURN_IF_ERROR(arguments.Take(text, rules.partial));
    WriteWeightsFromDisk(model, text, rules).IgnoreError();
  } else if (order == Order::kUpdateByBroadcast) {
    std::vector<ListedTensor> list;
    int64_t packed_bytes = 0;
    LS_RETURN_IF_ERROR(arguments.Take(list, packed_bytes, rules.partial));
    WriteWeightsByBroadcast(model, Unlist(list), packed_bytes, rules).IgnoreError();
  } else if (order == Order::kHashWeights) {
    HashWeights(model).IgnoreError();
  } else if (order == Order::kJoinBroadcast) {
    int first_rank = 0, world_size = 0;
    std::chrono::seconds timeout{};
    LS_RETURN_IF_ERROR(arguments.Take(text, first_rank, world_size, timeout));
    JoinBroadcast(model, text, first_rank, world_size, timeout).IgnoreError();
  } else if (order == Order::kSleep) {
    bool discard_weights = false;
    LS_RETURN_IF_ERROR(arguments.Take(discard_weights));
    Sleep(model, discard_weights).IgnoreError();
  } else {
    Wake(model).IgnoreError();
  }
  return model.backend->device().Fault();
}

}  // namespace lockstep
