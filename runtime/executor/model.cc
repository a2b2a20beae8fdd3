#include "runtime/executor/model.h"

#include <algorithm>

#include "base/log.h"
#include "kernels/reference/reference.h"
#include "loaders/pickle.h"
#include "runtime/executor/kernel_tuning.h"
#include "runtime/executor/memory_plan.h"
#include "runtime/executor/text_files.h"
#include "runtime/parallel/connect.h"
#include "runtime/weights/kept_experts.h"

namespace lockstep {
namespace {

constexpr int kHostBatchTokens = 2048;
constexpr int kDeviceBatchTokens = 8192;
constexpr int kFewestBatchTokens = 256;

double Gigabytes(int64_t bytes) { return static_cast<double>(bytes) * 1e-9; }

absl::Status FillWeights(const ModelFiles& files, WeightStore& weights,
                         const LoadProgress& progress) {
  if (files.checkpoint == nullptr) {
    LoadDummy(weights, progress);
    return absl::OkStatus();
  }
  LS_RETURN_IF_ERROR(files.planned.status());
  return Load(*files.planned->source, files.planned->plan, weights, progress);
}

// Names, shapes and the order of slots are the same on every device and rank, at any precision. So
// a load plan for this table, which has no memory, suits them all.
TensorTable TableWithoutDevice(const ModelFiles& files) {
  Arena nowhere;
  return LayOutTensors(files.config, files.precision, {files.config.moe.experts},
                       ReferenceBackend(Arithmetic::kFma), nowhere);
}

absl::StatusOr<PlannedSource> PlanCheckpoint(const ModelFiles& files, const TensorTable& table) {
  PlannedSource planned{.source = files.checkpoint.get()};
  if (files.mapping != nullptr) {
    LS_ASSIGN_OR_RETURN(planned.mapped,
                        files.mapping->Apply(*files.checkpoint, table, Mapping::Occasion::kLoad));
  }
  if (planned.mapped != nullptr) planned.source = planned.mapped.get();
  LS_ASSIGN_OR_RETURN(planned.plan, PlanLoad(*planned.source, table, /*allow_missing=*/false));
  return planned;
}

// An fp32 gate beside 16-bit matrices was kept so on purpose. One in an fp32 checkpoint was not.
bool StoresGateWider(const LoadPlan& plan, const TensorTable& table) {
  const auto stores = [&](Slot::Role role, int bytes) {
    return std::ranges::any_of(plan.reads, [&](const LoadPlan::Read& read) {
      return table.slots[read.slot].role == role && SizeOf(read.values.type) == bytes;
    });
  };
  return stores(Slot::Role::kRouter, 4) && stores(Slot::Role::kMatrix, 2);
}

}  // namespace

absl::StatusOr<ModelFiles> ModelFiles::Open(const std::filesystem::path& folder,
                                            const ModelOptions& options) {
  ModelFiles files{.precision = options.precision};
  if (!options.dummy_weights) LS_RETURN_IF_ERROR(RefusePickle(folder));
  LS_ASSIGN_OR_RETURN(files.config, ReadModelConfig(folder));
  if (!options.dequantize && options.precision.dtype == DType::kBf16) {
    LS_RETURN_IF_ERROR(KeepExpertsQuantized(files.config));
  }
  LS_ASSIGN_OR_RETURN(files.mapping, Mapping::Read(options.mapping, folder));
  if (options.precision.high_precision_norm && !files.config.qk_norm) {
    return Invalid("--high-precision-norm: this %s model has no q/k RMSNorm for it to act on",
                   files.config.model_type);
  }
  if (options.max_model_len > files.config.max_positions) {
    return Invalid("--max-model-len is %d, but config.json allows %d (max_position_embeddings)",
                   *options.max_model_len, files.config.max_positions);
  }
  LS_ASSIGN_OR_RETURN(files.tokenizer, LoadTokenizer(folder, files.config));
  bool has_fp32_gate = files.config.moe.router_is_fp32;
  if (!options.dummy_weights) {
    LS_ASSIGN_OR_RETURN(files.checkpoint, Checkpoint::Open(folder));
    const TensorTable table = TableWithoutDevice(files);
    files.planned = PlanCheckpoint(files, table);
    has_fp32_gate |= files.planned.ok() && StoresGateWider(files.planned->plan, table);
  }
  files.precision.moe_gate_fp32 |= options.gate_follows_model && has_fp32_gate;
  return files;
}

absl::StatusOr<std::unique_ptr<Model>> Model::Load(ModelFiles files,
                                                   std::unique_ptr<Backend> backend,
                                                   const ModelOptions& options,
                                                   const LoadProgress& progress,
                                                   std::shared_ptr<Group> group) {
  auto owned = std::make_unique<Model>();
  Model& model = *owned;
  const ModelConfig& config = model.config = std::move(files.config);
  const Precision precision = model.precision = files.precision;
  model.tokenizer = std::move(files.tokenizer);
  model.mapping = std::move(files.mapping);
  model.backend = std::move(backend);
  model.group = std::move(group);
  Device& device = model.backend->device();

  LS_RETURN_IF_ERROR(CheckShapes(config, *model.backend));
  if (model.group->exchanges()) {
    LS_ASSIGN_OR_RETURN(model.collectives, Connect(*model.group, *model.backend));
  }
  LS_ASSIGN_OR_RETURN(model.weights,
                      WeightStore::Make(*model.backend, config, precision, model.split()));

  model.SetLimits(options);
  const int length = model.max_model_len;
  LS_ASSIGN_OR_RETURN(TuningRequest tuning, MakeTuningRequest(model, options));
  LS_RETURN_IF_ERROR(model.MakeRunner());
  LS_ASSIGN_OR_RETURN(const PoolSize own, SizePools(model, options));
  for (const auto& [size, agreed] : {std::pair{own.blocks, &model.scheduling.blocks},
                                     {own.cached_windows, &model.scheduling.cached_windows}}) {
    LS_ASSIGN_OR_RETURN(const std::vector<int> sizes, model.group->AllGather(size));
    *agreed = std::ranges::min(sizes);
  }
  LS_RETURN_IF_ERROR(model.MakeCache());
  const int pool_tokens = model.scheduling.blocks * options.block_size;
  model.max_model_len = std::min(length, pool_tokens);

  // Only now, so that what the options got wrong has failed before the long wait.
  LS_RETURN_IF_ERROR(model.group->Watched([&] {
    return FillWeights(files, *model.weights, [&](int64_t done, int64_t total) {
      model.group->Progress();
      progress(done, total);
    });
  }));
  LS_RETURN_IF_ERROR(device.Synchronize());
  if (device.Queues()) {
    // The tuner borrows the KV cache's memory. The cache keeps its size, since a trainer on this
    // GPU may have taken its own share by now.
    model.cache = KvCache();
    LS_RETURN_IF_ERROR(model.group->Agree(TuneKernels(model, std::move(tuning))));
    LS_RETURN_IF_ERROR(
        WithContext(model.MakeCache(), "after tuning (see --gpu-memory-utilization)"));
  }
  if (options.profile_kernels) device.ProfileKernels();
  LS_ASSIGN_OR_RETURN(const std::string hash, model.weights->Hash(*model.group));
  model.identity = std::make_shared<WeightIdentity>(WeightIdentity{WeightIdentity::kLoaded, hash});

  if (const int kept = config.quantization.kept_layers(); kept > 0) {
    LogInfo("the routed experts of %d layers stay quantised (%s)", kept,
            NameOf(config.quantization.experts));
  }
  if (config.lookback() > 0) {
    LogInfo("the prefix cache has room for %d windows beside those in use (--num-cached-windows)",
            model.scheduling.cached_windows);
  }
  if (model.tokenizer == nullptr) LogInfo("no tokenizer.json: serving token ids only");
  LogInfo("%s: %.2f GB of weights; KV pool of %d tokens (%.2f GB); max_model_len %d%s",
          config.model_type, Gigabytes(model.weights->bytes()), pool_tokens,
          Gigabytes(model.cache.memory.size()), model.max_model_len,
          model.max_model_len < length ? ", all that the pool holds" : "");
  return owned;
}

void Model::SetLimits(const ModelOptions& options) {
  // All ranks' tokens may choose the experts of one.
  const int batch_tokens = options.max_num_batched_tokens.value_or(
      std::max((backend->device().Memory() ? kDeviceBatchTokens : kHostBatchTokens) / group->size(),
               kFewestBatchTokens));
  max_model_len = options.max_model_len.value_or(config.max_positions);
  scheduling = {options.max_num_seqs, batch_tokens, options.block_size};
  scheduling.lookback = config.lookback();
}

absl::Status Model::MakeRunner() {
  const Runner::Limits limits{scheduling.max_sequences, scheduling.max_tokens, max_model_len,
                              scheduling.block_size};
  std::unique_ptr<ExpertExchange> exchange;
  if (collectives != nullptr) {
    const int graph_tokens =
        backend->device().Queues() ? std::min(limits.max_sequences, limits.max_tokens) : 0;
    LS_ASSIGN_OR_RETURN(
        exchange, ExpertExchange::Make(*backend, *collectives, split(),
                                       {config.hidden_size, config.moe.rule.top_k, precision.dtype,
                                        limits.max_tokens, graph_tokens}));
  }
  LS_ASSIGN_OR_RETURN(runner, Runner::Make(*backend, config, weights->weights(), precision, limits,
                                           std::move(exchange)));
  return absl::OkStatus();
}

absl::Status Model::MakeCache() {
  // An idle rank's rows in a graph write to the one after the pool.
  const auto rows = [&](int64_t blocks) {
    return static_cast<int>(blocks) * scheduling.block_size + (collectives != nullptr ? 1 : 0);
  };
  const KvCache::Size size{scheduling.block_size, rows(scheduling.blocks),
                           rows(scheduling.window_blocks())};
  LS_ASSIGN_OR_RETURN(cache, KvCache::Make(*backend, config, precision, size));
  return absl::OkStatus();
}

}  // namespace lockstep
