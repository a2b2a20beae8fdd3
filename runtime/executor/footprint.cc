#include "runtime/executor/footprint.h"

#include "kernels/host_device.h"
#include "runtime/executor/memory_plan.h"
#include "runtime/executor/runner.h"

namespace lockstep {
namespace {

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

}  // namespace

absl::StatusOr<Footprint> MeasureFootprint(const ModelSpec& spec, const ModelOptions& options,
                                           const Deployment& deployment, Backend& backend) {
  const int ranks = deployment.ranks.value_or(1);
  ModelInfo model{.spec = spec,
                  .rounding = ResolveRounding(spec, options.precision),
                  .layout = {.ep = ranks, .rank = ranks - 1}};  // None has more.
  Arena weights;
  Declaration declared =
      DeclareModel(spec, model.rounding, model.layout, backend.packer(), weights);
  LS_RETURN_IF_ERROR(declared.CheckShapes(backend.device()));
  model.cache = declared.cache;
  PlanLimits(options, deployment.gpu, model);

  Tally tally(deployment.gpu);
  NoPeers peers;
  LS_RETURN_IF_ERROR(Runner::Make(model, {backend.ops(), tally, backend.packer(), nullptr,
                                          deployment.ranks ? &peers : nullptr})
                         .status());

  // How much memory is left is not known, so the least that serves stands for it.
  ModelOptions sized = options;
  if (model.cache.StateBytes() > 0) sized.max_num_seqs = options.max_num_seqs.value_or(1);
  if (!options.num_kv_blocks) {
    sized.num_kv_blocks = model.scheduling.BlocksFor(model.max_model_len);
    sized.cached_windows = options.cached_windows.value_or(0);
    sized.state_snapshots = options.state_snapshots.value_or(options.max_num_seqs.value_or(1));
  }
  LS_ASSIGN_OR_RETURN(const SchedulingLimits limits, PlanCache(model, sized, std::nullopt, 0));
  return Footprint{.weights = static_cast<int64_t>(weights.size()),
                   .activations = tally.bytes(),
                   .block = model.cache.groups[0].BlockBytes(limits.block_size),
                   .bounded = model.cache.BoundedBytes(limits),
                   .state = model.cache.StateBytes(),
                   .limits = limits,
                   .max_model_len = model.max_model_len,
                   .table = std::move(declared.tensors),
                   .experts = model.layout.ExpertsOf(ranks - 1, spec.routes().experts).count};
}

}  // namespace lockstep
