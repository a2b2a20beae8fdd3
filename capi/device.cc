#include <algorithm>
#include <optional>
#include <string_view>

#include "base/status.h"
#include "capi/internal.h"
#include "kernels/check/self_check.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/gpu.h"

namespace lockstep::capi {
namespace {

static_assert(LOCKSTEP_IPC_HANDLE_BYTES == cuda::kIpcHandleBytes);

thread_local std::string last_error;

absl::Status Open(absl::StatusOr<std::unique_ptr<Backend>> made, lockstep_device** device,
                  std::optional<Arithmetic> required = std::nullopt) {
  LS_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, std::move(made));
  LS_ASSIGN_OR_RETURN(const Arithmetic arithmetic, SelfCheck(*backend, required));
  ShapeLimits limits = backend->device().Limits();
  *device = new lockstep_device{std::move(backend), std::move(limits), arithmetic};
  return absl::OkStatus();
}

absl::StatusOr<Arithmetic> ArithmeticNamed(const char* name) {
  const std::string_view given = name != nullptr ? name : "";
  for (const Arithmetic arithmetic : {Arithmetic::kFma, Arithmetic::kHopper, Arithmetic::kAmpere}) {
    if (given == NameOf(arithmetic)) return arithmetic;
  }
  return Invalid("arithmetic is %s; expected fma, hopper or ampere", Quoted(given));
}

}  // namespace

int Guard(const std::function<absl::Status()>& work) {
  try {
    const absl::Status status = work();
    if (status.ok()) return 0;
    last_error = std::string(status.message());
  } catch (const std::exception& error) {  // No memory, or no more threads.
    last_error = error.what();
  }
  return -1;
}

extern "C" {

const char* lockstep_error() { return last_error.c_str(); }

int32_t lockstep_numerics_version() { return kNumericsVersion; }

int lockstep_open_cpu(int32_t threads, lockstep_device** device) {
  return Guard([&] { return Open(MakeCpuBackend({.threads = threads}), device); });
}

int lockstep_open_cpu_as(const char* arithmetic, int32_t threads, lockstep_device** device) {
  return Guard([&]() -> absl::Status {
    LS_ASSIGN_OR_RETURN(const Arithmetic wanted, ArithmeticNamed(arithmetic));
    return Open(MakeCpuBackend({.threads = threads, .arithmetic = wanted}), device, wanted);
  });
}

int lockstep_open_cuda(int32_t ordinal, void* stream, lockstep_device** device) {
  return Guard([&] { return Open(MakeCudaBackend(ordinal, stream), device); });
}

void lockstep_close(lockstep_device* device) { delete device; }

const char* lockstep_arithmetic(const lockstep_device* device) {
  return NameOf(device->arithmetic);
}

int lockstep_export(lockstep_device* device, const void* data, int64_t bytes,
                    char handle[LOCKSTEP_IPC_HANDLE_BYTES], int64_t* offset) {
  return Guard([&]() -> absl::Status {
    const MutexLock lock(device->mutex);
    LS_ASSIGN_OR_RETURN(Interconnect * ipc, device->backend->interconnect("CUDA IPC"));
    LS_ASSIGN_OR_RETURN(const ExportedBuffer exported, ipc->Export(data, bytes));
    std::ranges::copy(exported.handle, handle);
    *offset = static_cast<int64_t>(exported.offset);
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace lockstep::capi
