// The inline PTX that only sm_90a has: wgmma, TMA and mbarriers. As with ptx.cuh, the emulator has
// its own form of this header.
//
// wgmma and TMA reach shared memory through the async proxy. A barrier alone does not order them
// after plain stores or cp.async: FenceAsyncProxy must lie between.
#pragma once

#include <cstdint>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/ptx.cuh"

// Whether this pass of the compiler may use the rest. The host's pass only parses it.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LS_HAS_WGMMA 1
#else
#define LS_HAS_WGMMA 0
#endif

namespace lockstep::cuda {

// SharedMemory, for tiles whose swizzle repeats every 1,024 bytes of the address.
template <typename T>
__device__ __forceinline__ T* SwizzledSharedMemory() {
  extern __shared__ __align__(1024) unsigned char swizzled_memory[];
  return reinterpret_cast<T*>(swizzled_memory);
}

// A warpgroup is four warps, from a multiple of four. All of it must call these three.
template <int kRegisters>
__device__ __forceinline__ void ReleaseRegistersDownTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}
template <int kRegisters>
__device__ __forceinline__ void AcquireRegistersUpTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}
__device__ __forceinline__ void SyncWarpgroup() {
  asm volatile("bar.sync %0, 128;" : : "r"(1 + threadIdx.x / 128) : "memory");
}

// The compiler cannot hoist what depends on this out of a loop, where it would take registers.
__device__ __forceinline__ int ThreadInWarpgroup() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % 128);
}

// True in one lane of a whole warp. The compiler then starts TMA without a loop over the lanes.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile(
      "{\n"
      ".reg .pred one;\n"
      "elect.sync _|one, 0xffffffff;\n"
      "selp.b32 %0, 1, 0, one;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

// An mbarrier, in shared memory. A phase ends when all its arrivals and expected bytes have come.
struct Mbarrier {
  uint64_t state;
};

// A __syncthreads must come before any use.
__device__ __forceinline__ void InitBarrier(Mbarrier& barrier, int arrivals) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], %1;\n"
      "fence.mbarrier_init.release.cluster;"
      :
      : "r"(SharedAddress(&barrier)), "r"(arrivals)
      : "memory");
}

__device__ __forceinline__ void Arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :
               : "r"(SharedAddress(&barrier))
               : "memory");
}

// Arrives, and makes the phase also wait for this many bytes from CopyBox.
__device__ __forceinline__ void ArriveExpecting(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(SharedAddress(&barrier)), "r"(bytes)
               : "memory");
}

// CopyAsync from `chunks` times 16 bytes after `base`, unless that is kNoChunk. The address is
// spelt out because the compiler's wide multiplication stalls while a wgmma runs.
inline constexpr uint32_t kNoChunk = ~0u;
__device__ __forceinline__ void GatherAsync(void* shared, const void* base, uint32_t chunks,
                                            bool valid) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      ".reg .b32 low, high, low_offset, high_offset;\n"
      ".reg .b64 from;\n"
      "setp.ne.b32 wanted, %2, 0xffffffff;\n"
      "mov.b64 {low, high}, %1;\n"
      "shl.b32 low_offset, %2, 4;\n"
      "bfe.u32 high_offset, %2, 28, 4;\n"
      "add.cc.u32 low, low, low_offset;\n"
      "addc.u32 high, high, high_offset;\n"
      "mov.b64 from, {low, high};\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [from], 16, %3;\n"
      "}"
      :
      : "r"(SharedAddress(shared)), "l"(base), "r"(chunks), "r"(valid ? 16 : 0)
      : "memory");
}

// Arrives once all of this thread's GatherAsync so far have landed. It does not wait for that.
__device__ __forceinline__ void ArriveAfterCopies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
               :
               : "r"(SharedAddress(&barrier))
               : "memory");
}

// A whole warp waits until the current phase no longer has this parity. The first has parity 0.
__device__ __forceinline__ void WaitForPhase(Mbarrier& barrier, int parity) {
  asm volatile(
      "{\n"
      ".reg .pred ended;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again;\n"
      "}"
      :
      : "r"(SharedAddress(&barrier)), "r"(parity)
      : "memory");
}

// Orders the accesses to shared memory that this thread has made or waited for before the wgmma and
// TMA that follow it.
__device__ __forceinline__ void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// Starts a TMA copy of one box, whose bytes count at the barrier, zeros beyond the edges included.
// The map must lie in a __grid_constant__ parameter.
__device__ __forceinline__ void CopyBox(void* shared, const TensorMap& map, int col, int row,
                                        int matrix, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(SharedAddress(shared)), "l"(&map), "r"(col), "r"(row), "r"(matrix),
        "r"(SharedAddress(&barrier))
      : "memory");
}

// a / b, correctly rounded, if the sizes of both and of the result lie within 2^-64 to 2^64. These
// are the steps of div.rn without its branch, which keeps one division from overlapping the next.
__device__ __forceinline__ float DivideOrdinary(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  inverse = fmaf(fmaf(-b, inverse, 1.0f), inverse, inverse);
  const float quotient = a * inverse;
  return fmaf(fmaf(-b, quotient, a), inverse, quotient);
}

// E4m3ToFloat of byte 0 or 1 of each half of a word.
__device__ __forceinline__ void ConvertE4m3(uint32_t word, int byte, float& low, float& high) {
  asm("{\n"
      ".reg .b32 pair;\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.f16x2.e4m3x2 pair, %2;\n"
      "mov.b32 {low, high}, pair;\n"
      "cvt.f32.f16 %0, low;\n"
      "cvt.f32.f16 %1, high;\n"
      "}"
      : "=f"(low), "=f"(high)
      : "h"(static_cast<uint16_t>(__byte_perm(word, 0, 0x20 + 0x11 * byte))));
}

// The inverse of LoadMatricesTransposed.
__device__ __forceinline__ void StoreMatricesTransposed(void* row, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(SharedAddress(row)), "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

// A thread's accumulators of an m64nNk16 wgmma, for N up to 192. Warp w of the warpgroup has the
// rows from 16 w, and each four values are ptx.cuh's c for the next eight columns.
using WgmmaSums = float[96];

// Must lie between any other access to accumulators and a Wgmma on them.
__device__ __forceinline__ void FenceWgmma() {
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

// Closes a group of this warp's Wgmma.
__device__ __forceinline__ void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Waits for all but the newest kPending groups, which until then own their accumulators and may
// read their operands.
template <int kPending>
__device__ __forceinline__ void WaitForWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// Keeps the compiler from moving an access to the accumulators of kN columns across this place.
template <int kN>
__device__ __forceinline__ void Pin(WgmmaSums& c) {
#pragma unroll
  for (int i = 0; i < kN / 2; ++i) asm volatile("" : "+f"(c[i]) : : "memory");
}

// An instruction names its N and each of its registers in its text. It always has 96 outputs, so
// that its inputs keep their numbers.
#define LS_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LS_SUMS_32 LS_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LS_SUMS_48 LS_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LS_SUMS_64 LS_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LS_SUMS_80 LS_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define LS_SUMS_96 LS_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define LS_SUMS_112 LS_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LS_SUMS_128 LS_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LS_SUMS_144 LS_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define LS_SUMS_160 LS_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define LS_SUMS_176 LS_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define LS_SUMS_192 LS_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define LS_SUM(i) "+f"(*(i < kN / 2 ? &c[i] : &unused))
#define LS_EIGHT(i)                                                                     \
  LS_SUM(i), LS_SUM(i + 1), LS_SUM(i + 2), LS_SUM(i + 3), LS_SUM(i + 4), LS_SUM(i + 5), \
      LS_SUM(i + 6), LS_SUM(i + 7)
#define LS_WGMMA(n, operands, ...)                                                              \
  if constexpr (kN == n) {                                                                      \
    asm volatile(                                                                               \
        "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" LS_SUMS_##n "}, " operands \
        : LS_EIGHT(0), LS_EIGHT(8), LS_EIGHT(16), LS_EIGHT(24), LS_EIGHT(32), LS_EIGHT(40),     \
          LS_EIGHT(48), LS_EIGHT(56), LS_EIGHT(64), LS_EIGHT(72), LS_EIGHT(80), LS_EIGHT(88)    \
        : __VA_ARGS__                                                                           \
        : "memory");                                                                            \
  }
#define LS_WGMMA_FOR_N(...)                             \
  static_assert(kN % 16 == 0 && kN >= 16 && kN <= 192); \
  float unused = 0;                                     \
  LS_WGMMA(16, __VA_ARGS__)                             \
  LS_WGMMA(32, __VA_ARGS__)                             \
  LS_WGMMA(48, __VA_ARGS__)                             \
  LS_WGMMA(64, __VA_ARGS__)                             \
  LS_WGMMA(80, __VA_ARGS__)                             \
  LS_WGMMA(96, __VA_ARGS__)                             \
  LS_WGMMA(112, __VA_ARGS__)                            \
  LS_WGMMA(128, __VA_ARGS__)                            \
  LS_WGMMA(144, __VA_ARGS__)                            \
  LS_WGMMA(160, __VA_ARGS__)                            \
  LS_WGMMA(176, __VA_ARGS__)                            \
  LS_WGMMA(192, __VA_ARGS__)

// Starts c += a b, one k16 step of the tensor core, for the first kN columns. `a` describes 64 rows
// in shared memory and `b` kN rows, both along k.
template <int kN>
__device__ __forceinline__ void Wgmma(WgmmaSums& c, uint64_t a, uint64_t b) {
  LS_WGMMA_FOR_N("%96, %97, 1, 1, 1, 0, 0;", "l"(a), "l"(b))
}

// The same with ptx.cuh's `a` for each warp's rows. FenceWgmma and WaitForWgmma guard it as they do
// c.
template <int kN>
__device__ __forceinline__ void Wgmma(WgmmaSums& c, const uint32_t (&a)[4], uint64_t b) {
  LS_WGMMA_FOR_N("{%96, %97, %98, %99}, %100, 1, 1, 1, 0;", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "l"(b))
}

}  // namespace lockstep::cuda
