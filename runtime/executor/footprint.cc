#include "runtime/executor/footprint.h"

#include "kernels/reference/reference.h"
#include "runtime/executor/memory_plan.h"

namespace lockstep {
namespace {

// Its buffers are null, and none of its ops may run.
class Tally final : public HostDevice {
 public:
  explicit Tally(bool gpu) : gpu_(gpu) {}

  // The bytes that have been asked for since the last call.
  int64_t Take() { return std::exchange(bytes_, 0); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    bytes_ += static_cast<int64_t>(bytes);
    return Buffer();
  }
  void Upload(void*, const void*, size_t) override {}
  std::optional<DeviceMemory> Memory() const override {
    return gpu_ ? std::optional(DeviceMemory()) : std::nullopt;
  }
  bool Queues() const override { return gpu_; }

 private:
  const bool gpu_;
  int64_t bytes_ = 0;
};

class SizesOf final : public ReferencePacker {
 public:
  explicit SizesOf(const WeightPacker& packing) : packing_(packing) {}

  int64_t PackedSize(int rows, int cols) const override { return packing_.PackedSize(rows, cols); }
  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override {
    return packing_.QuantizedSize(rows, cols, quantization);
  }

 private:
  const WeightPacker& packing_;
};

class NoPeers final : public Collectives {
 public:
  void Exchange(std::span<const Transfer>, std::span<const Transfer>) override {}
  absl::Status Fault() override { return absl::OkStatus(); }
};

}  // namespace

absl::StatusOr<Footprint> MeasureFootprint(const ModelConfig& config, const ModelOptions& options,
                                           const Deployment& deployment, const Backend& packing) {
  LS_RETURN_IF_ERROR(CheckShapes(config, packing));
  auto device = std::make_unique<Tally>(deployment.gpu);
  Tally& tally = *device;
  const int ranks = deployment.ranks.value_or(1);
  Model model;
  model.config = config;
  model.precision = options.precision;
  // No rank has more experts than the last.
  model.group = std::make_shared<Group>(Group::Options{.rank = ranks - 1, .size = ranks});
  model.backend = std::make_unique<Backend>(
      Backend::Parts{std::move(device), std::make_unique<ReferenceOps>(Arithmetic::kFma),
                     std::make_unique<SizesOf>(packing.packer())});
  if (deployment.ranks) model.collectives = std::make_unique<NoPeers>();
  model.SetLimits(options);

  Footprint footprint{.experts = model.split().count(),
                      .max_model_len = model.max_model_len,
                      .max_tokens = model.scheduling.max_tokens};
  LS_ASSIGN_OR_RETURN(model.weights, WeightStore::Make(*model.backend, model.config,
                                                       model.precision, model.split()));
  footprint.weights = tally.Take();
  footprint.table = model.weights->table();
  LS_RETURN_IF_ERROR(model.MakeRunner());
  footprint.activations = tally.Take();

  // How much memory is left is not known, so the least that serves stands for it.
  ModelOptions sized = options;
  if (!options.num_kv_blocks) {
    sized.num_kv_blocks = (model.max_model_len + options.block_size - 1) / options.block_size;
    sized.cached_windows = options.cached_windows.value_or(0);
  }
  LS_ASSIGN_OR_RETURN(footprint.pools, SizePools(model, sized));
  model.scheduling.cached_windows = footprint.pools.cached_windows;
  footprint.block = model.block_bytes().main;
  footprint.window_pool = model.block_bytes().window * model.scheduling.window_blocks();
  return footprint;
}

}  // namespace lockstep
