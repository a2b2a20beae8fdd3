// Runs a kernel's grid: one block at a time, and in it one warp at a time until it must wait,
// which is as far apart as warps can ever get. A CUDA thread is a fiber.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "kernels/cuda/gpu.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep::emulator {

class GlobalMemory;

struct GridRun {
  uint64_t number = 0;  // varies the random order between launches
  // Keeps global memory closed until the first block has awaited the earlier kernels, so that a
  // load or store before that kills the process. Closing costs time in proportion to the memory.
  bool guards_start = false;
};

// Returns the first fault, or an empty string. Requires that the memory is open.
std::string RunGrid(const cuda::KernelCall& call, const cuda::LaunchShape& shape,
                    const GridRun& run, const Options& options, GlobalMemory& memory);

// The rest is for the running kernel.

inline constexpr int kLanes = 32;
inline constexpr int kChunkBytes = 16;

struct Index {
  unsigned x = 0;
  unsigned y = 0;
};

struct Coordinates {
  Index thread;
  Index block;
  Index block_size;
  Index grid_size;
};
inline constinit thread_local Coordinates coordinates;

// As a default argument, this is the caller's site.
constexpr Site Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  return {file, line};
}

// An instruction of a whole warp. It is given each lane's operands, and leaves its results there.
using WarpOperands = std::array<void*, kLanes>;
using WarpInstruction = void (*)(const WarpOperands& operands, const Site& site);

// Waits for all 32 lanes to reach this site, and for the instruction to run once.
void MeetWarp(const Site& site, WarpInstruction instruction, void* operands);
// For a WarpInstruction: other warps run until this holds. If none can, that is a fault.
void HoldWarpUntil(std::function<bool()> ready);
// Waits for every thread that has not returned to reach this site.
void MeetBlock(const Site& site);

// PTX's griddepcontrol.wait. Any launch may be one that overlaps the kernel before it, so a thread
// must get here before it touches global memory, and before it returns.
void AwaitEarlierKernels(const Site& site);
void Prefetch(const Site& site, const void* global, int bytes);
// Reads global memory, even while it is closed to a block that has not yet waited.
void ReadEarly(void* to, const void* global, size_t bytes);

void StartCopy(const Site& site, void* shared, const void* global, bool valid);
void CommitCopies();
void WaitForCopies(const Site& site, int pending);

// The block's shared memory, which must have at least `bytes`.
void* SharedMemory(const Site& site, size_t bytes);
// Whether these are 16 aligned bytes of shared memory. If not, the kernel has faulted.
bool CheckSharedChunk(const Site& site, const void* chunk);
// The same for the 16 bytes of global memory that a copy is about to read, which it counts.
bool CheckCopySource(const Site& site, const void* chunk);
// Between pointers and addresses in shared memory, which have the same alignment.
uint32_t SharedAddress(const void* shared);
char* SharedPointer(uint32_t address);
// Ends the launch when the warp next meets.
void Fault(const Site& site, const char* what);

const Options& RunningOptions();

}  // namespace lockstep::emulator
