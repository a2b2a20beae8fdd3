// The emulator's form of kernels/cuda/hopper_ptx.cuh. tests/cuda_emulator/hopper.h has its model.
#pragma once

#include <cstdint>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/quantization.h"
#include "tests/cuda_emulator/hopper.h"

#define LS_HAS_WGMMA 1
#define __grid_constant__

namespace lockstep::cuda {

using emulator::SharedAddress;

template <typename T>
T* SwizzledSharedMemory(const Site& site = Here()) {
  return SharedMemory<T>(site);
}

template <int kRegisters>
void ReleaseRegistersDownTo() {}
template <int kRegisters>
void AcquireRegistersUpTo() {}
inline void SyncWarpgroup(const Site& site = Here()) { emulator::hopper::SyncWarpgroup(site); }
inline int ThreadInWarpgroup() { return static_cast<int>(threadIdx.x % 128); }

// PTX does not say which lane it is.
inline bool ElectOne(const Site& site = Here()) {
  __syncwarp(site);
  return emulator::Lane() == 5;
}

struct Mbarrier {
  uint64_t state;
};

inline void InitBarrier(Mbarrier& barrier, int arrivals, const Site& site = Here()) {
  emulator::hopper::InitBarrier(site, &barrier, arrivals);
}

inline void Arrive(Mbarrier& barrier, const Site& site = Here()) {
  emulator::hopper::Arrive(site, &barrier, 0);
}

inline void ArriveExpecting(Mbarrier& barrier, int bytes, const Site& site = Here()) {
  emulator::hopper::Arrive(site, &barrier, bytes);
}

inline constexpr uint32_t kNoChunk = ~0u;
inline void GatherAsync(void* shared, const void* base, uint32_t chunks, bool valid,
                        const Site& site = Here()) {
  if (chunks == kNoChunk) return;
  emulator::hopper::StartGather(
      site, shared, valid ? static_cast<const char*>(base) + size_t{16} * chunks : nullptr);
}

inline void ArriveAfterCopies(Mbarrier& barrier, const Site& site = Here()) {
  emulator::hopper::ArriveAfterCopies(site, &barrier);
}

inline void WaitForPhase(Mbarrier& barrier, int parity, const Site& site = Here()) {
  emulator::hopper::WaitForPhase(site, &barrier, parity);
}

inline void FenceAsyncProxy(const Site& site = Here()) { emulator::hopper::FenceAsyncProxy(site); }

inline void CopyBox(void* shared, const TensorMap& map, int col, int row, int matrix,
                    Mbarrier& barrier, const Site& site = Here()) {
  emulator::hopper::StartBox(site, shared, map, {col, row, matrix}, &barrier);
}

inline float DivideOrdinary(float a, float b, const Site& site = Here()) {
  for (const float value : {a, b, a / b}) {
    if (fabsf(value) < 0x1p-64f || fabsf(value) > 0x1p64f) {
      emulator::Fault(site, "a division that is not ordinary");
    }
  }
  return a / b;
}

inline void ConvertE4m3(uint32_t word, int byte, float& low, float& high) {
  low = E4m3ToFloat(static_cast<uint8_t>(word >> 8 * byte));
  high = E4m3ToFloat(static_cast<uint8_t>(word >> (16 + 8 * byte)));
}

inline void StoreMatricesTransposed(void* row, const uint32_t (&in)[4], const Site& site = Here()) {
  emulator::hopper::StoreMatricesTransposed(site, row, in);
}

using WgmmaSums = float[96];

inline void FenceWgmma(const Site& site = Here()) { emulator::hopper::FenceWgmma(site); }
inline void CommitWgmma(const Site& site = Here()) { emulator::hopper::CommitWgmma(site); }

template <int kPending>
void WaitForWgmma(const Site& site = Here()) {
  emulator::hopper::WaitForWgmma(site, kPending);
}

template <int kN>
void Pin(WgmmaSums& /*c*/) {}

template <int kN>
void Wgmma(WgmmaSums& c, uint64_t a, uint64_t b, const Site& site = Here()) {
  emulator::hopper::StartWgmma(site, kN, {c, nullptr}, a, b);
}

template <int kN>
void Wgmma(WgmmaSums& c, const uint32_t (&a)[4], uint64_t b, const Site& site = Here()) {
  emulator::hopper::StartWgmma(site, kN, {c, a}, 0, b);
}

}  // namespace lockstep::cuda
