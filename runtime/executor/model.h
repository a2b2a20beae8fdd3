// From a checkpoint folder to a model that is ready to run.
#pragma once

#include <filesystem>
#include <memory>

#include "loaders/checkpoint.h"
#include "loaders/tokenizer/tokenizer.h"
#include "runtime/engine/scheduler.h"
#include "runtime/executor/model_options.h"
#include "runtime/executor/runner.h"
#include "runtime/weights/load.h"
#include "runtime/weights/mapping.h"
#include "runtime/weights/weight_identity.h"

namespace lockstep {

// The tensors of a checkpoint or an update, and what to do with them.
struct PlannedSource {
  std::unique_ptr<TensorSource> mapped;  // may be null
  const TensorSource* source = nullptr;
  LoadPlan plan;
};

// All that can be read and checked without a device.
struct ModelFiles {
  static absl::StatusOr<ModelFiles> Open(const std::filesystem::path& folder,
                                         const ModelOptions& options);

  ModelConfig config;
  Precision precision;                     // with the gate's default resolved
  std::unique_ptr<Tokenizer> tokenizer;    // null if the folder has none
  std::unique_ptr<Checkpoint> checkpoint;  // null with dummy weights
  std::unique_ptr<Mapping> mapping;        // null without --aoa-config
  // Of `checkpoint`. A misfit is reported later, once the other ranks can hear of it or a dry run
  // has listed what would fit.
  absl::StatusOr<PlannedSource> planned = PlannedSource();
};

struct Model {
  // Every rank of the group calls it.
  static absl::StatusOr<std::unique_ptr<Model>> Load(
      ModelFiles files, std::unique_ptr<Backend> backend, const ModelOptions& options,
      const LoadProgress& progress, std::shared_ptr<Group> group = std::make_shared<Group>());

  // Sets all the limits below but the pool's blocks, which may lower `max_model_len` later.
  void SetLimits(const ModelOptions& options);
  // These make `runner` and `cache`, from the limits below.
  absl::Status MakeRunner();
  absl::Status MakeCache();
  KvCache::BlockBytes block_bytes() const {
    return KvCache::BytesOfBlock(config, precision, scheduling.block_size);
  }
  ExpertSplit split() const { return {config.moe.experts, group->rank(), group->size()}; }

  ModelConfig config;
  Precision precision;
  std::unique_ptr<Tokenizer> tokenizer;  // may be null
  std::unique_ptr<Mapping> mapping;      // may be null
  int max_model_len = 0;
  Scheduler::Limits scheduling;                    // of each rank
  std::shared_ptr<const WeightIdentity> identity;  // as loaded; Controller knows of updates
  int64_t cache_epoch = 0;                         // rises when the keys in `cache` become useless

  // In the order of their dependence.
  std::shared_ptr<Group> group;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collectives> collectives;  // null unless the group exchanges
  std::unique_ptr<NcclGroup> trainer;        // null unless one may broadcast
  std::string trainer_id;
  std::function<bool()> abandoned;  // whether the caller of some maintenance has gone; may be null
  std::unique_ptr<WeightStore> weights;
  std::unique_ptr<Runner> runner;  // null while it sleeps
  KvCache cache;
};

}  // namespace lockstep
