// What Hopper does beside a block's threads: mbarriers, the copies that end at them, and wgmma.
//
// With CopyTiming::kLate a copy poisons its destination and lands only when a warp waits for its
// phase, and a wgmma reads its operands and writes its accumulators only at its wait. With kEager
// both happen at once. Either way it is a fault if wgmma or TMA touches what cp.async or stmatrix
// has written since the latest proxy fence that its warp made, or learnt of through mbarriers.
// Plain stores are not followed.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/cuda/gpu.h"
#include "tests/cuda_emulator/grid.h"

namespace lockstep::emulator::hopper {

// Why the driver would refuse them, or null.
const char* Refusal(const cuda::BoxedMatrices& matrices);
cuda::TensorMap Encode(const cuda::BoxedMatrices& matrices);

// The grid calls these two.
void StartBlock();
void EndThread();

// The rest is for the running kernel. kernels/cuda/hopper_ptx.cuh says what each does.

void InitBarrier(const Site& site, void* barrier, int arrivals);
void Arrive(const Site& site, void* barrier, int expected_bytes);
void ArriveAfterCopies(const Site& site, void* barrier);
void WaitForPhase(const Site& site, void* barrier, int parity);
void SyncWarpgroup(const Site& site);
void FenceAsyncProxy(const Site& site);

// Null `global` copies zeros.
void StartGather(const Site& site, void* shared, const void* global);
struct Box {
  int col;
  int row;
  int matrix;
};
void StartBox(const Site& site, void* shared, const cuda::TensorMap& map, Box box, void* barrier);
void StoreMatricesTransposed(const Site& site, void* row, const uint32_t* in);

void FenceWgmma(const Site& site);
struct Registers {
  float* c;
  const uint32_t* a;  // [4], or null if a descriptor stands for it
};
void StartWgmma(const Site& site, int n, Registers registers, uint64_t a, uint64_t b);
void CommitWgmma(const Site& site);
void WaitForWgmma(const Site& site, int pending);

}  // namespace lockstep::emulator::hopper
