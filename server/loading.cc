#include "server/loading.h"

#include <chrono>
#include <iostream>

#include "base/log.h"
#include "loaders/local_checkpoint.h"
#include "loaders/model_folder.h"
#include "runtime/executor/dry_run.h"
#include "runtime/executor/layouts.h"
#include "runtime/executor/text_files.h"
#include "runtime/spec/fingerprint.h"
#include "runtime/spec/numerics.h"
#include "server/cluster/rank_facts.h"
#include "server/device.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

void LogNumerics(const ServerOptions& options, const ModelFiles& files) {
  const Precision& precision = files.precision;
  const auto word = [](bool on) { return on ? "on" : "off"; };
  LogInfo(
      "RL mode %s; dtype %s, moe_gate_fp32 %s, rope_fp32 %s, high_precision_norm %s, lm_head_fp32 "
      "%s",
      word(options.rl_mode), DTypeName(precision.dtype), word(precision.moe_gate_fp32),
      word(precision.rope_fp32), word(precision.high_precision_norm), word(precision.lm_head_fp32));
  LogInfo("numerics_fingerprint %s, of %s", NumericsFingerprint(files.spec, files.rounding()),
          DescribeNumerics(files.spec, files.rounding()));
  if (options.dynamic_load_weight == true && files.rounding().router_logits != DType::kF32) {
    LogWarning(
        "--dynamic-load-weight leaves the router in bf16, unlike older FastDeploy; "
        "add --moe-gate-fp32 for an fp32 router");
  }
}

LoadProgress ProgressLog() {
  return [next = Clock::time_point()](int64_t done, int64_t total) mutable {
    if (done < total && Clock::now() < next) return;
    next = Clock::now() + std::chrono::seconds(1);
    LogInfo("loading weights: %3d%% of %.3g billion parameters", 100 * done / total, total * 1e-9);
  };
}

}  // namespace

absl::StatusOr<Source> OpenSource(const ServerOptions& options) {
  if (const std::string& local = options.local_checkpoint_dir; !local.empty()) {
    LS_RETURN_IF_ERROR(WithContext(CheckPullFolder(local), "--local-checkpoint-dir"));
  }
  LS_ASSIGN_OR_RETURN(auto folder, FindModelFolder(options.model, options.hub_cache));
  LS_ASSIGN_OR_RETURN(ModelFiles files, ModelFiles::Open(folder, options.loading));
  LS_RETURN_IF_ERROR(CheckLayout(files.spec, options.ranks.layout()));
  return Source{std::move(folder), std::move(files)};
}

absl::StatusOr<Loaded> Load(const ServerOptions& options, Source source, Cluster& cluster) {
  LS_ASSIGN_OR_RETURN(const std::shared_ptr<Group> group, cluster.Join());
  absl::StatusOr<OpenedDevice> device = OpenDevice(options, source.files.spec);
  LS_RETURN_IF_ERROR(group->Agree(device.status()));
  LS_RETURN_IF_ERROR(
      CompareRanks(*group, options.loading, source.files, *device->backend, device->arithmetic));
  LogNumerics(options, source.files);
  if (group->leads()) LogUnusedSamplingDefaults(source.folder);
  if (options.control && group->leads() && source.files.spec.quantization.kept_layers() > 0) {
    LogWarning(
        "the experts stay quantised, so updates from bf16 will be refused; add --dequantize to "
        "train");
  }
  LS_ASSIGN_OR_RETURN(auto worker, Worker::Load(std::move(source.files), std::move(device->backend),
                                                options.loading, ProgressLog(), group));
  return Loaded{std::move(worker), device->arithmetic};
}

absl::Status DryRun(ServerOptions options) {
  LS_ASSIGN_OR_RETURN(const auto folder, FindModelFolder(options.model, options.hub_cache));
  options.loading.dummy_weights |= !HasWeights(folder);
  LS_ASSIGN_OR_RETURN(const Source source, OpenSource(options));
  options.loading.precision = source.files.precision;
  LS_ASSIGN_OR_RETURN(const StandIn device, MakeStandIn(options.device, source.files.spec));
  Deployment deployment{options.ranks.layout(), device.gpu};
  if (options.dry_run_gpu_gb) {
    if (!device.gpu) return Invalid("--gpu-memory-gb is given, and this daemon would run on a CPU");
    deployment.gpu_bytes = *options.dry_run_gpu_gb * int64_t{1'000'000'000};
  }
  return ReportDryRun(source.files, options.loading, deployment, *device.backend, std::cout);
}

}  // namespace lockstep
