// One rank's device state: its weights, its KV cache and its runner.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "kernels/backend.h"
#include "runtime/executor/commands.h"
#include "runtime/executor/model_files.h"
#include "runtime/executor/runner.h"
#include "runtime/weights/load.h"

namespace lockstep {

class DeviceLoader;

// Rank 0's last word on a write that nothing else has refused.
using AdmitPlan = std::function<absl::Status(const LoadPlan&)>;

struct WriteRules {
  bool partial = false;     // tensors may be missing, and keep their values
  TensorProblems problems;  // that the caller has found, to be listed with the others
  AdmitPlan admit;          // may be null
};

// Whether a map of trainers' NCCL groups may take one of that name.
template <typename Groups>
absl::Status CheckRoomForGroup(const Groups& groups, const std::string& name) {
  constexpr size_t kMostGroups = 64;
  if (groups.size() < kMostGroups || groups.contains(name)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the daemon is in ", kMostGroups, " groups, which is the limit; leave one, such as ",
      Quoted(groups.begin()->first)));
}

// Every rank of the group makes the same calls in the same order: rank 0 through its Executor, and
// the others in Follow. But for the steps, each call has the same outcome on all. One thread at a
// time may use a worker.
class Worker {
 public:
  static absl::StatusOr<std::unique_ptr<Worker>> Load(
      ModelFiles files, std::unique_ptr<Backend> backend, const ModelOptions& options,
      const LoadProgress& progress, std::shared_ptr<Group> group = std::make_shared<Group>());

  const ModelInfo& model() const { return model_; }
  Group& group() const { return *group_; }
  Backend& backend() const { return *backend_; }
  const TensorTable& table() const { return weights_->table(); }
  bool asleep() const { return runner_ == nullptr; }
  // Rises when the keys in the cache become useless.
  int64_t cache_epoch() const { return cache_epoch_; }
  // The unique id of a trainer's NCCL group, or empty if the worker is in none of that name.
  std::string TrainerId(const std::string& name) const;

  // As Runner's. A rank takes part in a step's exchanges even with no rows of its own.
  void Start(Step& step);
  absl::Status Finish(const Step& step);

  // These write in place. The cache's epoch rises if any rank may have changed a weight, even in a
  // write that fails. `source` is null on all ranks but 0.
  absl::Status WriteRelayed(const TensorSource* source, const WriteRules& rules);
  absl::Status WriteFromDisk(const std::string& folder, const WriteRules& rules);
  absl::Status WriteBroadcast(const command::UpdateByBroadcast& update, const WriteRules& rules);

  // As WeightStore::Hash. Every slot must hold a whole tensor.
  absl::StatusOr<std::string> HashWeights() { return weights_->Hash(*group_); }
  // `give_up` is as in NcclOptions.
  absl::Status JoinBroadcast(const command::JoinBroadcast& join, std::function<bool()> give_up);
  void LeaveBroadcast(const std::string& name) { trainers_.erase(name); }

  // Frees the KV cache and the activations, and offloads the weights to the host or drops all but
  // an MTP head's.
  absl::Status Sleep(bool discard_weights);
  // After a failure it still sleeps, and may be woken again.
  absl::Status Wake();

 private:
  struct Trainer {
    std::string id;
    std::unique_ptr<NcclGroup> group;
  };

  Worker(std::unique_ptr<Backend> backend, std::shared_ptr<Group> group)
      : group_(std::move(group)), backend_(std::move(backend)) {}

  Device& device() const { return backend_->device(); }

  // The parts of Load, in order.
  absl::Status MakeWeights();
  absl::Status MakeRunner();
  absl::Status SizeCache(const ModelOptions& options);
  absl::Status MakeCache();
  absl::Status FillWeights(const ModelFiles& files, const LoadProgress& progress);
  absl::Status Tune(TuningRequest request);
  void LogLoaded(int wanted_length) const;

  // Nothing on a CPU, or unless the GPU's copier has passed its check, which the first call runs.
  std::optional<DeviceLoader> MakeDeviceLoader();
  // Unless the source is sequential, call these two inside Group::Watched.
  absl::Status PlanUpdate(const TensorSource& given, const WriteRules& rules,
                          PlannedSource& planned, const CompareRanges& compare = nullptr);
  absl::Status ScanUpdate(PlannedSource& planned, bool will_relay);
  // No rank writes unless all have `checked`, and it fails on all unless all have written.
  absl::Status WriteOnAllRanks(const absl::Status& checked,
                               const std::function<absl::Status()>& write);

  // In the order of their dependence.
  ModelInfo model_;
  const std::shared_ptr<Group> group_;
  const std::unique_ptr<Backend> backend_;
  std::unique_ptr<Collectives> collectives_;  // null unless the group exchanges
  std::map<std::string, Trainer> trainers_;   // by the name of the group
  std::unique_ptr<WeightStore> weights_;
  std::unique_ptr<Runner> runner_;
  KvCache cache_;
  int64_t cache_epoch_ = 0;
  std::optional<bool> copier_works_;  // once it has been checked
};

}  // namespace lockstep
