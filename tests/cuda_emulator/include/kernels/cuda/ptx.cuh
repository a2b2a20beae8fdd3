// The emulator's form of kernels/cuda/ptx.cuh, which it hides by coming first on the include path.
// It also has as much of the CUDA language as the kernels use, so that they compile as C++.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/numerics.h"
#include "tests/cuda_emulator/instructions.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define threadIdx (::lockstep::emulator::coordinates.thread)
#define blockIdx (::lockstep::emulator::coordinates.block)
#define blockDim (::lockstep::emulator::coordinates.block_size)
#define gridDim (::lockstep::emulator::coordinates.grid_size)

namespace lockstep::emulator {

inline int Lane() { return static_cast<int>(threadIdx.x % kLanes); }

inline void MeetLanes(uint32_t mask, const Site& site, WarpInstruction instruction,
                      void* operands) {
  if (mask != 0xffffffffu) Fault(site, "only the full mask is emulated");
  MeetWarp(site, instruction, operands);
}

template <typename T>
T ShuffleFrom(uint32_t mask, T value, int source, const Site& site) {
  ShuffleOperands operands{0, source, 0};
  std::memcpy(&operands.value, &value, sizeof(T));
  MeetLanes(mask, site, Shuffle, &operands);
  std::memcpy(&value, &operands.result, sizeof(T));
  return value;
}

inline uint32_t Reduced(uint32_t mask, uint32_t value, WarpInstruction how, const Site& site) {
  MeetLanes(mask, site, how, &value);
  return value;
}

}  // namespace lockstep::emulator

namespace lockstep::cuda {

using emulator::Here;
using emulator::Site;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Fibers yield only at meeting points, so every access is atomic.
inline uint32_t atomicAdd(uint32_t* sum, uint32_t addend) {
  return std::exchange(*sum, *sum + addend);
}
inline uint32_t atomicOr(uint32_t* word, uint32_t bits) {
  return std::exchange(*word, *word | bits);
}

inline void __syncthreads(const Site& site = Here()) { emulator::MeetBlock(site); }

// The thread never runs again, since a fault ends the launch at the next meeting point.
inline void __trap(const Site& site = Here()) {
  emulator::Fault(site, "trap");
  emulator::MeetBlock(site);
}

inline void __syncwarp(const Site& site = Here()) {
  emulator::MeetWarp(site, [](const emulator::WarpOperands&, const Site&) {}, nullptr);
}

template <typename T>
T __shfl_sync(uint32_t mask, T value, int lane, const Site& site = Here()) {
  return emulator::ShuffleFrom(mask, value, lane, site);
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int distance, const Site& site = Here()) {
  return emulator::ShuffleFrom(mask, value, emulator::Lane() ^ distance, site);
}

template <typename T>
T __shfl_up_sync(uint32_t mask, T value, int distance, const Site& site = Here()) {
  const int lane = emulator::Lane();
  return emulator::ShuffleFrom(mask, value, lane >= distance ? lane - distance : lane, site);
}

inline uint32_t __ballot_sync(uint32_t mask, bool vote, const Site& site = Here()) {
  return emulator::Reduced(mask, uint32_t{vote} << emulator::Lane(), emulator::ReduceAdd, site);
}

inline int __reduce_add_sync(uint32_t mask, int value, const Site& site = Here()) {
  return static_cast<int>(emulator::Reduced(mask, value, emulator::ReduceAdd, site));
}

inline uint32_t __reduce_min_sync(uint32_t mask, uint32_t value, const Site& site = Here()) {
  return emulator::Reduced(mask, value, emulator::ReduceMin, site);
}

inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value, const Site& site = Here()) {
  return emulator::Reduced(mask, value, emulator::ReduceMax, site);
}

template <typename T>
T* SharedMemory(const Site& site = Here()) {
  return static_cast<T*>(emulator::SharedMemory(site, sizeof(T)));
}

inline void AwaitEarlierKernels(const Site& site = Here()) { emulator::AwaitEarlierKernels(site); }

template <typename T>
T* InRegister(T* shared) {
  return shared;
}

inline void Prefetch(const void* global, int bytes, const Site& site = Here()) {
  emulator::Prefetch(site, global, bytes);
}

inline uint32_t CountAndWrap(uint32_t* global, uint32_t highest) {
  return std::exchange(*global, *global >= highest ? 0 : *global + 1);
}

inline void PrefetchLine(const void* global, const Site& site = Here()) {
  emulator::Prefetch(site, global, /*bytes=*/16);
}

template <typename T>
T LoadEarly(const T* global) {
  T value;
  emulator::ReadEarly(&value, global, sizeof(T));
  return value;
}

inline void CopyAsync(void* shared, const void* global, bool valid, const Site& site = Here()) {
  emulator::StartCopy(site, shared, global, valid);
}

inline void CopyAsyncOnce(void* shared, const void* global, bool valid, const Site& site = Here()) {
  CopyAsync(shared, global, valid, site);
}

using emulator::CommitCopies;

template <int kPending>
void WaitForCopies(const Site& site = Here()) {
  emulator::WaitForCopies(site, kPending);
}

inline void LoadMatrices(uint32_t (&out)[4], const void* row, const Site& site = Here()) {
  emulator::LoadMatricesOperands operands{row, out};
  emulator::MeetWarp(site, emulator::LoadMatrices, &operands);
}

inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* row, const Site& site = Here()) {
  emulator::LoadMatricesOperands operands{row, out};
  emulator::MeetWarp(site, emulator::LoadMatricesTransposed, &operands);
}

inline void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                const Site& site = Here()) {
  emulator::MmaOperands operands{a, {b0, b1}, c};
  emulator::MeetWarp(site, emulator::Mma, &operands);
}

inline uint32_t PackBf16(float low, float high) {
  return uint32_t{ToBf16(high).bits} << 16 | ToBf16(low).bits;
}

// A product of two bf16 is exact in fp32, unless it is too small to round to any bf16 but zero.
inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  return PackBf16(FloatOf(a << 16) * FloatOf(b << 16),
                  FloatOf(a & 0xffff0000u) * FloatOf(b & 0xffff0000u));
}

}  // namespace lockstep::cuda
