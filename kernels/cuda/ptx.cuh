// All inline PTX, and the one way to shared memory. The emulator has its own form of this header,
// which also supplies the CUDA built-ins that the kernels use.
//
// With g = lane / 4 and t = lane % 4, a lane holds these elements of an m16n8k16 matmul. A
// register of bf16 holds two neighbours along k, the lower in its low half.
//
//   a[0] (m = g, k = 2t)   a[1] (g + 8, 2t)   a[2] (g, 2t + 8)   a[3] (g + 8, 2t + 8)
//   b[0] (n = g, k = 2t)   b[1] (g, 2t + 8)
//   c[0] (m = g, n = 2t)   c[1] (g, 2t + 1)   c[2] (g + 8, 2t)   c[3] (g + 8, 2t + 1)
#pragma once

#include <cstdint>

namespace lockstep::cuda {

// The block's dynamic shared memory. Kernels declare none of their own.
template <typename T>
__device__ __forceinline__ T* SharedMemory() {
  extern __shared__ __align__(128) unsigned char shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Returns its argument, in a way that makes ptxas keep it. Otherwise a loop works the address out
// in every round, from a special register that is slow to read on sm_90. Whole warps call this.
template <typename T>
__device__ __forceinline__ T* InRegister(T* shared) {
  const uint32_t address = __shfl_sync(0xffffffffu, SharedAddress(shared), threadIdx.x);
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// With programmatic dependent launch a kernel starts while the one before it is still running. This
// waits until that one has ended and its writes are visible, which in a plain launch it has. Every
// thread of every kernel calls it before it touches global memory, and before it returns: the next
// kernel waits for this one alone. It also lets the next kernel start, if that was launched so.
__device__ __forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

// Asks for whole chunks of 16 bytes to be brought into L2. All SMs see one L2, so this cannot make
// a later load stale, and it may come before AwaitEarlierKernels. Only code that can start early
// has the instruction.
__device__ __forceinline__ void Prefetch([[maybe_unused]] const void* global,
                                         [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
               :
               : "l"(__cvta_generic_to_global(global)), "r"(bytes));
#endif
}

// The same for one line, where each lane has its own.
__device__ __forceinline__ void PrefetchLine(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global)));
}

// The one load that may come before AwaitEarlierKernels. It must then read memory that the host
// uploads and no kernel writes, since an upload ends before any later kernel starts. Attention's
// plan is such memory, and so is the block table of a batch that has a plan. A trainer's batches,
// whose tables its own kernels may write, have none. After the wait this is a load like any other.
template <typename T>
__device__ __forceinline__ T LoadEarly(const T* global) {
  return *global;
}

// Adds one to a counter, or resets it to zero if it is at `highest`, and returns its old value. It
// releases the writes that came before it, and acquires those of the threads that counted earlier.
__device__ __forceinline__ uint32_t CountAndWrap(uint32_t* global, uint32_t highest) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(__cvta_generic_to_global(global)), "r"(highest)
               : "memory");
  return old;
}

// Starts copying 16 aligned bytes, past L1. If not `valid` it writes zeros and reads nothing.
__device__ __forceinline__ void CopyAsync(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for bytes that are read once. L2 evicts them first, and so keeps what is read again.
__device__ __forceinline__ void CopyAsyncOnce(void* shared, const void* global, bool valid) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(SharedAddress(shared)), "l"(global), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" : : : "memory");
}

// Waits for all but this thread's newest kPending groups. Other threads see them after a barrier.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Loads four 8x8 bf16 matrices. Lane 8j + r points at row r of matrix j, and every lane's out[j]
// receives row g, columns 2t and 2t + 1.
__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// The same, but out[j] receives column g, rows 2t and 2t + 1.
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// c += a b: one k16 step of the tensor core.
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ToBf16 of two values at once. The instruction takes the high half first.
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// The products of two pairs of bf16, each rounded to nearest even, with subnormals kept. sm_80 has
// no plain multiplication, and adding -0 changes nothing.
__device__ __forceinline__ uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  return product;
}

}  // namespace lockstep::cuda
