#include "runtime/executor/worker.h"

#include <algorithm>

#include "base/log.h"
#include "runtime/executor/kernel_tuning.h"
#include "runtime/executor/memory_plan.h"
#include "runtime/parallel/connect.h"

namespace lockstep {
namespace {

double Gigabytes(size_t bytes) { return static_cast<double>(bytes) * 1e-9; }

// A GPU waits for its peers without a timeout of its own. A CPU's exchanges have one each.
template <typename Work>
auto WatchedOnGpu(const Device& device, Group& group, const Work& work) {
  return device.Queues() ? group.Watched(work) : work();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Worker::Load(ModelFiles files,
                                                     std::unique_ptr<Backend> backend,
                                                     const ModelOptions& options,
                                                     const LoadProgress& progress,
                                                     std::shared_ptr<Group> group) {
  std::unique_ptr<Worker> owned(new Worker(std::move(backend), std::move(group)));
  Worker& worker = *owned;
  Device& device = worker.device();
  ModelInfo& model = worker.model_ = {.spec = files.spec,
                                      .precision = files.precision,
                                      .rounding = files.rounding(),
                                      .tokenizer = std::move(files.tokenizer),
                                      .chat_template = std::move(files.chat_template),
                                      .mapping = std::move(files.mapping),
                                      .layout = worker.group_->layout(),
                                      .device = device.Description()};
  PlanLimits(options, device.Memory().has_value(), model);
  const int wanted_length = model.max_model_len;
  LS_RETURN_IF_ERROR(worker.MakeWeights());
  LS_RETURN_IF_ERROR(worker.MakeRunner());
  LS_RETURN_IF_ERROR(worker.SizeCache(options));
  LS_ASSIGN_OR_RETURN(
      TuningRequest tuning,
      MakeTuningRequest(worker.runner_->gemms(), model.scheduling, options, *worker.group_));
  LS_RETURN_IF_ERROR(worker.MakeCache());

  // Only now, so that what the options got wrong has failed before the long wait.
  LS_RETURN_IF_ERROR(worker.group_->Watched([&] { return worker.FillWeights(files, progress); }));
  LS_RETURN_IF_ERROR(device.Synchronize());
  if (device.Queues()) LS_RETURN_IF_ERROR(worker.Tune(std::move(tuning)));
  if (options.profile_kernels) device.ProfileKernels();
  LS_ASSIGN_OR_RETURN(const std::string hash, worker.HashWeights());
  model.identity = std::make_shared<WeightIdentity>(WeightIdentity{WeightIdentity::kLoaded, hash});
  worker.LogLoaded(wanted_length);
  return owned;
}

absl::Status Worker::MakeWeights() {
  const auto declare = [this](Arena& arena, bool lists_tensors) {
    return DeclareModel(model_.spec, model_.rounding, model_.layout, backend_->packer(), arena,
                        lists_tensors);
  };
  Arena nowhere;
  const Declaration declared = declare(nowhere, false);
  LS_RETURN_IF_ERROR(declared.CheckShapes(device()));
  model_.cache = declared.cache;
  if (group_->exchanges()) {
    LS_ASSIGN_OR_RETURN(collectives_, Connect(*group_, *backend_));
  }
  LS_ASSIGN_OR_RETURN(weights_, WeightStore::Make(device(), backend_->packer(), model_.layout,
                                                  [declare](Arena& arena) {
                                                    return declare(arena, true).tensors;
                                                  }));
  return absl::OkStatus();
}

absl::Status Worker::MakeRunner() {
  LS_ASSIGN_OR_RETURN(runner_, Runner::Make(model_, {backend_->ops(), device(), backend_->packer(),
                                                     weights_->data(), collectives_.get()}));
  return absl::OkStatus();
}

// Every rank takes the least that any has room for.
absl::Status Worker::SizeCache(const ModelOptions& options) {
  LS_ASSIGN_OR_RETURN(
      const SchedulingLimits own,
      PlanCache(model_, options, device().Memory(), static_cast<int64_t>(weights_->bytes())));
  LS_ASSIGN_OR_RETURN(const std::vector<SchedulingLimits> all, group_->AllGather(own));
  SchedulingLimits& limits = model_.scheduling = own;
  for (const SchedulingLimits& other : all) {
    limits.blocks = std::min(limits.blocks, other.blocks);
    limits.cached_prefixes = std::min(limits.cached_prefixes, other.cached_prefixes);
    limits.max_sequences = std::min(limits.max_sequences, other.max_sequences);
  }
  model_.max_model_len = std::min(model_.max_model_len, limits.blocks * limits.block_size);
  return absl::OkStatus();
}

absl::Status Worker::MakeCache() {
  LS_ASSIGN_OR_RETURN(cache_, KvCache::Make(device(), model_.cache, model_.scheduling));
  return absl::OkStatus();
}

absl::Status Worker::FillWeights(const ModelFiles& files, const LoadProgress& progress) {
  const LoadProgress note = [&](int64_t done, int64_t total) {
    group_->Progress();
    progress(done, total);
  };
  if (files.checkpoint == nullptr) {
    LoadDummy(*weights_, note);
    return absl::OkStatus();
  }
  LS_RETURN_IF_ERROR(files.planned.status());
  return lockstep::Load(*files.planned->source, files.planned->plan, *weights_, note);
}

// The tuner borrows the KV cache's memory. The cache keeps its size, since a trainer on this GPU
// may have taken its own share by now.
absl::Status Worker::Tune(TuningRequest request) {
  cache_ = KvCache();
  LS_RETURN_IF_ERROR(group_->Agree(TuneKernels(device(), *group_, std::move(request))));
  return WithContext(MakeCache(), "after tuning (see --gpu-memory-utilization)");
}

void Worker::LogLoaded(int wanted_length) const {
  const QuantizationConfig& quantization = model_.spec.quantization;
  const SchedulingLimits& limits = model_.scheduling;
  if (const int kept = quantization.kept_layers(); kept > 0) {
    LogInfo("the routed experts of %d layers stay quantised (%s)", kept,
            NameOf(quantization.experts));
  }
  if (const std::optional<MtpTensors>& mtp = table().mtp) {
    LogInfo("the MTP head, %s*, takes %.2f GB of the weights", mtp->prefix,
            Gigabytes(weights_->bytes() - mtp->first_byte));
  }
  if (const int64_t state = model_.cache.StateBytes(); state > 0) {
    LogInfo(
        "room for the recurrent states of %d sequences (--max-num-seqs) and %d snapshots "
        "(--num-state-snapshots), at %.1f MB each",
        limits.max_sequences, limits.cached_prefixes, static_cast<double>(state) * 1e-6);
  } else if (model_.cache.groups.size() > 1) {
    LogInfo("the prefix cache has room for %d windows beside those in use (--num-cached-windows)",
            limits.cached_prefixes);
  }
  if (model_.tokenizer == nullptr) LogInfo("no tokenizer.json: serving token ids only");
  LogInfo("%s: %.2f GB of weights; KV cache of %d tokens (%.2f GB); max_model_len %d%s",
          model_.spec.model_type, Gigabytes(weights_->bytes()), limits.blocks * limits.block_size,
          Gigabytes(cache_.bytes()), model_.max_model_len,
          model_.max_model_len < wanted_length ? ", all that the cache holds" : "");
}

void Worker::Start(Step& step) {
  WatchedOnGpu(device(), *group_, [&] { runner_->Start(step, cache_); });
}

absl::Status Worker::Finish(const Step& step) {
  const absl::Status status =
      WatchedOnGpu(device(), *group_, [&] { return runner_->Finish(step); });
  LS_RETURN_IF_ERROR(WithContext(status, "the device failed"));
  return collectives_ != nullptr ? collectives_->Fault() : absl::OkStatus();
}

absl::Status Worker::Sleep(bool discard_weights) {
  const absl::Status status =
      discard_weights ? weights_->Discard(*group_) : weights_->Offload(*group_);
  if (status.ok()) {
    runner_ = nullptr;
    cache_ = KvCache();
    ++cache_epoch_;
  }
  // The trainer may take every GPU's memory as soon as this returns.
  return group_->Agree(status);
}

absl::Status Worker::Wake() {
  if (!asleep()) return absl::OkStatus();
  absl::Status status = group_->Agree([&] {
    LS_RETURN_IF_ERROR(weights_->Restore());
    if (!cache_.allocated()) LS_RETURN_IF_ERROR(MakeCache());
    LS_RETURN_IF_ERROR(MakeRunner());
    return device().Synchronize();
  }());
  if (!status.ok()) runner_ = nullptr;
  return status;
}

}  // namespace lockstep
