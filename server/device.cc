#include "server/device.h"

#include "absl/strings/str_split.h"
#include "base/log.h"
#include "base/status.h"
#include "kernels/check/self_check.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/quantized_layout.h"
#include "kernels/cuda/shape_limits.h"
#include "kernels/reference/reference.h"
#include "runtime/executor/host_limits.h"
#include "runtime/models/decoder.h"

namespace lockstep {
namespace {

struct StandInDevice final : HostDevice {
  std::string Description() const override { return "a GPU"; }
  ShapeLimits Limits() const override { return cuda::AcceptedShapes(); }
};

// Other weights are row-major on a GPU, as they are in the reference.
struct StandInPacker final : ReferencePacker {
  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override {
    return cuda::QuantizedLayout{rows, cols, quantization}.Bytes() / SizeOf(DType::kBf16);
  }
};

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int ordinal, const ModelSpec& spec) {
  LS_ASSIGN_OR_RETURN(std::unique_ptr<Backend> gpu, MakeCudaBackend(ordinal));
  LS_RETURN_IF_ERROR(CheckShapes(spec, *gpu));
  return gpu;
}

// The CPU would be far slower, and its bits are not those of a trainer on the GPU.
absl::Status GpuRefusal(DeviceChoice choice, const absl::Status& cause) {
  if (choice == DeviceChoice::kCuda) return WithContext(cause, "--device cuda");
  return {cause.code(),
          absl::StrCat("--device auto found a GPU that cannot serve this model: ", cause.message(),
                       "; pass --device cpu to serve it on the CPU")};
}

absl::StatusOr<std::unique_ptr<Backend>> Choose(const ServerOptions& options,
                                                const ModelSpec& spec) {
  const bool automatic = options.device == DeviceChoice::kAuto;
  const absl::Status found = automatic ? FindGpu() : absl::OkStatus();
  if (!found.ok()) LogInfo("--device auto chose cpu: %s", found.message());
  if (!found.ok() || options.device == DeviceChoice::kCpu) {
    BindToOwnCpus(options.ranks.local_rank, options.ranks.per_node(), options.threads);
    return MakeCpuBackend(
        {.threads = options.threads, .arithmetic = options.arithmetic.value_or(Arithmetic::kFma)});
  }
  absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenGpu(options.ranks.local_rank, spec);
  if (!gpu.ok()) return GpuRefusal(options.device, gpu.status());
  if (automatic) LogInfo("--device auto chose cuda: there is a GPU that takes this model");
  return gpu;
}

// A log record is one line, and the ranks agree on one rank's error alone. So each rank logs its
// own report, a line at a time, and its error is the first line.
absl::Status LogReport(const absl::Status& failure) {
  const std::vector<std::string> lines = absl::StrSplit(failure.message(), '\n');
  for (const std::string& line : lines) LogError("%s", line);
  return {failure.code(), lines.front() + "; the log lists each case, and says what to do"};
}

}  // namespace

absl::StatusOr<OpenedDevice> OpenDevice(const ServerOptions& options, const ModelSpec& spec) {
  OpenedDevice device;
  LS_ASSIGN_OR_RETURN(device.backend, Choose(options, spec));
  const bool gpu = device.backend->device().Memory().has_value();
  const absl::StatusOr<SelfCheckResult> checked =
      RunSelfCheck(*device.backend, gpu ? std::nullopt : options.arithmetic);
  if (!checked.ok()) return LogReport(checked.status());
  device.arithmetic = checked->arithmetic;
  // Tensor cores take no part in fp32.
  if (options.loading.precision.dtype == DType::kF32) device.arithmetic = Arithmetic::kFma;
  if (options.arithmetic && *options.arithmetic != device.arithmetic) {
    return Invalid(
        "--arithmetic is %s, and that of %s is %s; a GPU computes only its own, so leave the flag "
        "out or add --device cpu",
        NameOf(*options.arithmetic), device.backend->device().Description(),
        NameOf(device.arithmetic));
  }

  LogInfo("device: %s; self-check passed; arithmetic %s, numerics_version %d",
          device.backend->device().Description(), NameOf(device.arithmetic), kNumericsVersion);
  if (!checked->dot_refusal.empty()) {
    LogWarning("this CPU's bf16 dot instruction would change results, so it is not used: %s",
               checked->dot_refusal);
  }
  if (device.arithmetic == Arithmetic::kUnknown) {
    LogWarning(
        "this GPU matches no known tensor core: align and other ranks will refuse its arithmetic");
    for (const std::string& line : checked->ruled_out) LogWarning("%s", line);
  }
  return device;
}

absl::StatusOr<StandIn> MakeStandIn(DeviceChoice choice, const ModelSpec& spec) {
  if (choice != DeviceChoice::kCpu) {
    auto gpu = std::make_unique<Backend>(Backend::Parts{
        std::make_unique<StandInDevice>(), std::make_unique<ReferenceOps>(Arithmetic::kFma),
        std::make_unique<StandInPacker>()});
    const absl::Status fits = CheckShapes(spec, *gpu);
    if (fits.ok()) return StandIn{std::move(gpu), /*gpu=*/true};
    if (choice == DeviceChoice::kCuda || FindGpu().ok()) return GpuRefusal(choice, fits);
  }
  LS_ASSIGN_OR_RETURN(std::unique_ptr<Backend> cpu, MakeCpuBackend({}));
  return StandIn{std::move(cpu), /*gpu=*/false};
}

}  // namespace lockstep
