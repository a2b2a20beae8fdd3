#include "runtime/executor/footprint.h"

#include <algorithm>

#include "kernels/host_device.h"
#include "runtime/executor/memory_plan.h"
#include "runtime/executor/runner.h"

namespace lockstep {
namespace {

// An allowance for what a GPU holds beside the model: CUDA's context, workspaces and NCCL's
// buffers.
constexpr int64_t kGpuOverheadBytes = 1'000'000'000;

// Its buffers are null.
class Tally final : public HostDevice {
 public:
  explicit Tally(bool gpu) : HostDevice("a dry run"), gpu_(gpu) {}

  int64_t bytes() const { return bytes_; }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    bytes_ += static_cast<int64_t>(bytes);
    return Buffer();
  }
  void Upload(void*, const void*, size_t) override {}
  bool Queues() const override { return gpu_; }

 private:
  const bool gpu_;
  int64_t bytes_ = 0;
};

class NoPeers final : public Collectives {
 public:
  void Exchange(std::span<const Transfer>, std::span<const Transfer>) override {}
  absl::Status Fault() override { return absl::OkStatus(); }
};

// As Worker::SizeCache would find them.
int64_t CacheTokens(const ModelInfo& model, const ModelOptions& options, int64_t gpu_bytes,
                    int64_t used) {
  const int64_t free = gpu_bytes - kGpuOverheadBytes - used;
  if (free <= 0) return 0;
  const DeviceMemory memory{static_cast<size_t>(gpu_bytes), static_cast<size_t>(free)};
  const absl::StatusOr<SchedulingLimits> limits = PlanCache(model, options, memory, 0);
  if (!limits.ok()) return 0;
  // It takes a number of blocks that is given on trust.
  const int64_t bytes = model.cache.groups[0].BlockBytes(limits->block_size) * limits->blocks +
                        model.cache.BoundedBytes(*limits);
  return bytes <= free ? int64_t{limits->blocks} * limits->block_size : 0;
}

absl::StatusOr<Footprint> MeasureRank(const ModelSpec& spec, const ModelOptions& options,
                                      const Deployment& deployment, Backend& backend,
                                      bool lists_tensors) {
  ModelInfo model{.spec = spec,
                  .rounding = ResolveRounding(spec, options.precision),
                  .layout = deployment.layout};
  Arena weights;
  Declaration declared =
      DeclareModel(spec, model.rounding, model.layout, backend.packer(), weights, lists_tensors);
  LS_RETURN_IF_ERROR(declared.CheckShapes(backend.device()));
  model.cache = declared.cache;
  PlanLimits(options, deployment.gpu, model);

  Tally tally(deployment.gpu);
  NoPeers peers;
  LS_RETURN_IF_ERROR(
      Runner::Make(model, {backend.ops(), tally, backend.packer(), nullptr, &peers}).status());

  // How much memory is left is not known, so the least that serves stands for it.
  ModelOptions sized = options;
  if (model.cache.StateBytes() > 0) sized.max_num_seqs = options.max_num_seqs.value_or(1);
  if (!options.num_kv_blocks) {
    sized.num_kv_blocks = model.scheduling.BlocksFor(model.max_model_len);
    sized.cached_windows = options.cached_windows.value_or(0);
    sized.state_snapshots = options.state_snapshots.value_or(options.max_num_seqs.value_or(1));
  }
  LS_ASSIGN_OR_RETURN(const SchedulingLimits limits, PlanCache(model, sized, std::nullopt, 0));
  const auto weight_bytes = static_cast<int64_t>(weights.size());
  return Footprint{
      .weights = weight_bytes,
      .activations = tally.bytes(),
      .block = model.cache.groups[0].BlockBytes(limits.block_size),
      .bounded = model.cache.BoundedBytes(limits),
      .state = model.cache.StateBytes(),
      .limits = limits,
      .max_model_len = model.max_model_len,
      .cache_tokens = CacheTokens(model, options, deployment.gpu_bytes.value_or(0),
                                  weight_bytes + tally.bytes()),
      .table = std::move(declared.tensors),
      .experts = model.layout.ExpertsOf(model.layout.rank, spec.routes().experts).count};
}

}  // namespace

// The last rank has the most experts, but another of its group may have more of something else.
absl::StatusOr<Footprint> MeasureFootprint(const ModelSpec& spec, const ModelOptions& options,
                                           const Deployment& deployment, Backend& backend,
                                           bool lists_tensors) {
  Deployment each = deployment;
  each.layout.rank = each.layout.size() - 1;
  LS_ASSIGN_OR_RETURN(Footprint most, MeasureRank(spec, options, each, backend, lists_tensors));
  while (each.layout.tp_rank() > 0) {
    --each.layout.rank;
    LS_ASSIGN_OR_RETURN(const Footprint other, MeasureRank(spec, options, each, backend, false));
    for (const auto bytes : {&Footprint::weights, &Footprint::activations, &Footprint::block,
                             &Footprint::bounded, &Footprint::state}) {
      most.*bytes = std::max(most.*bytes, other.*bytes);
    }
    most.cache_tokens = std::min(most.cache_tokens, other.cache_tokens);
  }
  return most;
}

}  // namespace lockstep
