// Runs steps on the device: it uploads one, issues all its ops, and later waits for the results.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include "runtime/executor/model_info.h"
#include "runtime/executor/sampler.h"

namespace lockstep {

// Owns the activations, and the CUDA graphs.
class Runner {
 public:
  // What it runs with. All of it must outlive the runner, as must the model.
  struct Resources {
    Ops& ops;
    Device& device;
    const WeightPacker& packer;
    void* weights = nullptr;             // as WeightStore::data
    Collectives* collectives = nullptr;  // null if the layout exchanges nothing
  };

  static absl::StatusOr<std::unique_ptr<Runner>> Make(const ModelInfo& model,
                                                      const Resources& resources);

  // Steps run in the order in which they start, always with the same cache.
  void Start(Step& step, const KvCache& cache);
  // Fills in the step's result. Only a fault of the device fails it.
  absl::Status Finish(const Step& step) { return device_.Await(step.finished); }

  const std::map<GemmShape, ModelGemms>& gemms() const { return gemms_; }

 private:
  enum class Part : uint8_t { kLayers, kMtpAfterLayers, kMtpAlone };

  Runner(const ModelInfo& model, const Resources& resources)
      : ops_(resources.ops),
        device_(resources.device),
        group_{model.layout, resources.collectives},
        layers_(model.spec.num_layers()),
        max_positions_(model.max_model_len),
        routes_per_token_(model.spec.routes().per_token()),
        has_mtp_(model.spec.mtp.has_value()),
        decoder_(model.spec, model.rounding, group_),
        sampler_(ops_, device_, decoder_) {}

  absl::Status MakeActivations(const Resources& resources, const Capacity& capacity);
  absl::Status MakeInputs(const ModelInfo& model, const Capacity& capacity);
  void RunLayers(Step& step, const KvCache& cache);
  void Prepare(const StepInput& input);
  void UploadBatch(const Batch& batch);
  // Issues that part for the prepared batch, through its graph if the step is one.
  void Issue(Part part, const StepInput& input, const KvCache& cache, Tracer* tracer = nullptr);
  bool OnEveryRank(bool here);

  Ops& ops_;
  Device& device_;
  const TensorGroup group_;
  const int layers_, max_positions_, routes_per_token_;
  const bool has_mtp_;
  Decoder decoder_;
  Sampler sampler_;
  std::unique_ptr<ExpertExchange> exchange_;
  std::map<GemmShape, ModelGemms> gemms_;  // These two are as in Declaration.
  std::optional<std::tuple<int, int, int>> planned_heads_;

  Arena activations_, inputs_;
  DeviceBatch batch_;
  DeviceArray<int32_t> mtp_rows_;
  void* trace_window_ = nullptr;
  std::vector<int32_t> rank_tokens_;
  int32_t* votes_ = nullptr;  // by rank
  // By their part, their rows and StepInput::graph_tokens.
  std::map<std::tuple<Part, int, int>, std::function<void()>> graphs_;
};

}  // namespace lockstep
