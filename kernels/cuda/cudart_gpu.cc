// Gpu, on the CUDA runtime.

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "base/status.h"
#include "kernels/cuda/cublaslt.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_backend.h"

namespace lockstep {
namespace cuda {
namespace {

static_assert(sizeof(cudaIpcMemHandle_t) == kIpcHandleBytes);

// The runtime finds the driver's functions, so that the driver need not be linked. May be null.
void* DriverFunction(const char* name, [[maybe_unused]] unsigned version) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
  return function;
}

// Only the driver's API knows an allocation's bounds.
IpcMemory AllocationAround(const void* device) {
  void* function = DriverFunction("cuMemGetAddressRange", 3020);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  if (function == nullptr || reinterpret_cast<PFN_cuMemGetAddressRange_v3020>(function)(
                                 &base, &bytes, reinterpret_cast<CUdeviceptr>(device)) != 0) {
    return {.error = "the driver knows no allocation there"};
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's pointers are integers.
  return {.base = reinterpret_cast<void*>(base), .bytes = bytes};
}

std::string ReleaseName(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

class CudartGpu final : public Gpu {
 public:
  // A failure here is reported by the first Synchronize.
  CudartGpu(int ordinal, std::optional<void*> stream)
      : ordinal_(ordinal),
        owns_stream_(!stream),
        stream_(static_cast<cudaStream_t>(stream.value_or(nullptr))) {
    Select();
    cudaDeviceProp properties{};
    Check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
    int driver = 0;
    Check(cudaDriverGetVersion(&driver), "reading the driver's version");
    info_ = {.name = properties.name,
             .major = properties.major,
             .minor = properties.minor,
             .multiprocessors = properties.multiProcessorCount,
             .memory = properties.totalGlobalMem,
             .l2_bytes = properties.l2CacheSize,
             .software = absl::StrFormat("CUDA %s on a driver for %s", ReleaseName(CUDART_VERSION),
                                         ReleaseName(driver))};
    if (owns_stream_) {
      Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
    }
    for (cudaEvent_t& event : events_) {
      Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    }
  }

  ~CudartGpu() override {
    Select();
    for (cudaEvent_t event : events_) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    if (owns_stream_ && stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  const DeviceInfo& Info() const override { return info_; }

  size_t FreeMemory() const override {
    Select();
    size_t free = 0;
    size_t total = 0;
    Check(cudaMemGetInfo(&free, &total), "reading the free memory");
    return free;
  }

  void* Allocate(size_t bytes) override { return AllocateWith(cudaMalloc, bytes); }
  void Free(void* memory) override {
    Synchronize();
    Check(cudaFree(memory), "freeing memory");
  }

  void* AllocatePinned(size_t bytes) override { return AllocateWith(cudaMallocHost, bytes); }
  void FreePinned(void* memory) override {
    Synchronize();
    Check(cudaFreeHost(memory), "freeing pinned memory");
  }

  IpcMemory ExportMemory(const void* device, size_t /*bytes*/) override {
    Select();
    IpcMemory memory = AllocationAround(device);
    if (!memory.error.empty()) return memory;
    cudaIpcMemHandle_t handle{};
    const cudaError_t error = cudaIpcGetMemHandle(&handle, memory.base);
    if (error != cudaSuccess) return {.error = cudaGetErrorString(error)};
    memory.handle.assign(handle.reserved, sizeof(handle));
    return memory;
  }

  IpcMemory OpenMemory(const std::string& handle) override {
    Select();
    cudaIpcMemHandle_t native{};
    std::memcpy(native.reserved, handle.data(), sizeof(native));
    void* base = nullptr;
    const cudaError_t error = cudaIpcOpenMemHandle(&base, native, cudaIpcMemLazyEnablePeerAccess);
    if (error != cudaSuccess) return {.error = cudaGetErrorString(error)};
    IpcMemory memory = AllocationAround(base);
    if (!memory.error.empty()) CloseMemory(base);
    return memory;
  }

  void CloseMemory(void* base) override {
    Synchronize();
    Check(cudaIpcCloseMemHandle(base), "closing shared memory");
  }

  void CopyToDevice(void* device, const void* pinned, size_t bytes) override {
    Select();
    Check(cudaMemcpyAsync(device, pinned, bytes, cudaMemcpyHostToDevice, stream_), "uploading");
  }

  void CopyToHost(void* pinned, const void* device, size_t bytes) override {
    Select();
    Check(cudaMemcpyAsync(pinned, device, bytes, cudaMemcpyDeviceToHost, stream_), "downloading");
  }

  void AllowSharedMemory(const KernelCall& call, size_t bytes) override {
    Select();
    Check(cudaFuncSetAttribute(Symbol(call), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(bytes)),
          call.name);
  }

  void Launch(const KernelCall& call, const LaunchShape& shape) override {
    cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks, shape.blocks_y),
                                    .blockDim = dim3(shape.threads),
                                    .dynamicSmemBytes = shape.shared_bytes,
                                    .stream = stream_,
                                    .attrs = &overlap,
                                    .numAttrs = call.overlaps && after_our_kernel_ ? 1u : 0u};
    Select();
    ChooseCarveout(call, shape);
    void* arguments[] = {const_cast<void*>(call.params)};
    Check(cudaLaunchKernelExC(&config, Symbol(call), arguments), call.name);
    after_our_kernel_ = true;
  }

  bool CanOverlap(void (*kernel)()) override { return AttributesOf(kernel).ptxVersion >= 90; }
  bool HasWgmma(void (*kernel)()) override {
    return info_.major == 9 && AttributesOf(kernel).maxThreadsPerBlock > 1;
  }

  TensorMap MapTensor(const BoxedMatrices& boxed) override {
    static const auto encode = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
        DriverFunction("cuTensorMapEncodeTiled", 12000));
    // The driver wants a context. Select would also keep the next launch from overlapping.
    Check(cudaSetDevice(ordinal_), "selecting the GPU");
    const auto count = [](int64_t value) { return static_cast<cuuint64_t>(value); };
    const int64_t apart = boxed.matrices > 1 ? boxed.matrix_stride : boxed.rows * boxed.row_stride;
    const cuuint64_t sizes[] = {count(boxed.cols), count(boxed.rows), count(boxed.matrices)};
    const cuuint64_t strides[] = {count(boxed.row_stride) * sizeof(Bf16),
                                  count(apart) * sizeof(Bf16)};
    const cuuint32_t box[] = {static_cast<cuuint32_t>(boxed.box_cols),
                              static_cast<cuuint32_t>(boxed.box_rows), 1};
    const cuuint32_t steps[] = {1, 1, 1};
    const CUtensorMapSwizzle swizzle = boxed.box_cols == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : boxed.box_cols == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                              : CU_TENSOR_MAP_SWIZZLE_32B;
    CUtensorMap map{};
    // A miss also brings a row's next box into L2, which gains 2% where the weights are the limit.
    if (encode == nullptr ||
        encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void*>(boxed.data), sizes,
               strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
      Check(cudaErrorInvalidValue, "describing a GEMM's operand to TMA");
    }
    return std::bit_cast<TensorMap>(map);
  }

  Stopwatch Bracket(const std::function<void()>& work) override {
    const auto record = [this] {
      Select();
      cudaEvent_t event = nullptr;
      Check(cudaEventCreate(&event), "creating an event");
      // Otherwise a capture would keep only the order that the event stands for.
      const unsigned flags = capturing_ ? cudaEventRecordExternal : cudaEventRecordDefault;
      Check(cudaEventRecordWithFlags(event, stream_, flags), "recording an event");
      return std::shared_ptr<CUevent_st>(event, cudaEventDestroy);
    };
    auto start = record();
    work();
    return [this, start = std::move(start), end = record()] {
      Select();
      float milliseconds = 0;
      Check(cudaEventSynchronize(end.get()), "waiting for queued work");
      Check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing a kernel");
      return 1e-3 * milliseconds;
    };
  }

  // The plain run loads the kernels. Each replay is queued behind another, so the GPU never waits
  // for the host between the two readings.
  double Benchmark(const std::function<void()>& work) override {
    work();
    BeginCapture();
    work();
    std::function<void()> run = EndCapture();
    if (!run) run = work;
    run();
    const std::array stopwatches = {Bracket(run), Bracket(run), Bracket(run)};
    return std::min({stopwatches[0](), stopwatches[1](), stopwatches[2]()});
  }

  LibraryOffer AskLibrary(const LibraryShape& shape, const LibraryWorkspace& workspace) override {
    Select();
    if (!library_) library_ = OpenCublasLt([this] { return static_cast<cudaStream_t>(Stream()); });
    return library_(shape, workspace);
  }

  const nccl::Library& Nccl() override { return nccl::Load(); }
  void* Stream() override {
    Select();
    return stream_;
  }

  // Other threads' CUDA calls do not disturb a capture in this mode.
  void BeginCapture() override {
    Select();
    Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "starting a graph");
    capturing_ = true;
  }

  std::function<void()> EndCapture() override {
    Select();
    capturing_ = false;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    Check(cudaStreamEndCapture(stream_, &graph), "recording a graph");
    if (graph != nullptr) {
      const cudaError_t error = cudaGraphInstantiate(&executable, graph, 0);
      if (error != cudaErrorMemoryAllocation) Check(error, "instantiating a graph");
      cudaGraphDestroy(graph);
    }
    if (executable == nullptr) return nullptr;
    return [this, owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      Select();
      Check(cudaGraphLaunch(owned.get(), stream_), "launching a graph");
    };
  }

  void RecordEvent(int event) override {
    Select();
    Check(cudaEventRecord(events_[event], stream_), "recording an event");
  }

  void WaitForEvent(int event) override {
    Select();
    Check(cudaEventSynchronize(events_[event]), "waiting for queued work");
  }

  bool Idle() override {
    Select();
    const cudaError_t state = cudaStreamQuery(stream_);
    if (state != cudaErrorNotReady) Check(state, "running queued work");
    return state != cudaErrorNotReady;
  }

  std::string Synchronize() override {
    Select();
    Check(cudaStreamSynchronize(stream_), "running queued work");
    return failure_;
  }
  std::string Failure() const override { return failure_; }

 private:
  static const void* Symbol(const KernelCall& call) {
    return reinterpret_cast<const void*>(call.kernel);
  }

  cudaFuncAttributes AttributesOf(void (*kernel)()) const {
    Select();
    cudaFuncAttributes attributes{};
    Check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
          "reading a kernel's attributes");
    return attributes;
  }

  // An SM changes its split of L1 and shared memory only when idle. So a small grid takes the split
  // of the GEMMs, or the next kernel could not start on its SMs and the one after would crowd into
  // them. A large grid with little shared memory is faster with the larger L1.
  void ChooseCarveout(const KernelCall& call, const LaunchShape& shape) {
    const bool small = int64_t{shape.blocks} * shape.blocks_y <= info_.multiprocessors;
    const bool most = shape.shared_bytes > kDefaultSharedBytes || (call.overlaps && small);
    if (std::exchange(takes_most_shared_[call.kernel], most) == most) return;
    Check(
        cudaFuncSetAttribute(Symbol(call), cudaFuncAttributePreferredSharedMemoryCarveout,
                             most ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault),
        call.name);
  }

  // The current GPU belongs to the calling thread, which may differ from call to call. All that
  // reaches the stream comes through here, NCCL's and cuBLASLt's work too.
  void Select() const {
    after_our_kernel_ = false;
    Check(cudaSetDevice(ordinal_), "selecting the GPU");
  }

  void Check(cudaError_t error, const char* action) const {
    if (error == cudaSuccess || !failure_.empty()) return;
    failure_ = absl::StrCat(action, ": ", cudaGetErrorString(error));
  }

  void* AllocateWith(cudaError_t (*allocate)(void**, size_t), size_t bytes) {
    Select();
    void* memory = nullptr;
    const cudaError_t error = allocate(&memory, bytes);
    if (error != cudaErrorMemoryAllocation) Check(error, "allocating memory");
    return error == cudaSuccess ? memory : nullptr;
  }

  int ordinal_;
  bool owns_stream_;
  cudaStream_t stream_;
  DeviceInfo info_;
  std::array<cudaEvent_t, kEvents> events_{};
  Library library_;  // opened on first use
  bool capturing_ = false;
  std::map<void (*)(), bool> takes_most_shared_;
  // A launch overlaps only a kernel of ours, which is the case that the start-up trial covers.
  mutable bool after_our_kernel_ = false;
  mutable std::string failure_;
};

absl::Status CheckOrdinal(int ordinal) {
  LS_RETURN_IF_ERROR(FindGpu());
  int driver = 0, count = 0;
  cudaDriverGetVersion(&driver);
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver supports CUDA %s and this build needs %d: update the driver, or "
        "build with an older toolkit",
        ReleaseName(driver), CUDART_VERSION / 1000));
  }
  if (error != cudaSuccess) {
    return absl::FailedPreconditionError(
        absl::StrCat("CUDA cannot start: ", cudaGetErrorString(error)));
  }
  if (ordinal < 0 || ordinal >= count) {
    return Invalid("no CUDA device %d: %d are visible (see CUDA_VISIBLE_DEVICES)", ordinal, count);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace cuda

absl::Status FindGpu() {
  int driver = 0, count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return absl::FailedPreconditionError("no NVIDIA driver: libcuda.so.1 cannot be loaded");
  }
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaErrorNoDevice && error != cudaErrorStubLibrary) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("no CUDA device: ", cudaGetErrorString(error)));
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device, std::optional<void*> stream) {
  LS_RETURN_IF_ERROR(cuda::CheckOrdinal(device));
  return cuda::MakeBackend(std::make_unique<cuda::CudartGpu>(device, stream));
}

}  // namespace lockstep
