#include "tests/cuda_emulator/hopper.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "kernels/numerics.h"
#include "tests/cuda_emulator/memory.h"
#include "tests/cuda_emulator/mma_tile.h"

namespace lockstep::emulator::hopper {
namespace {

using cuda::BoxedMatrices;

constexpr int kChunkValues = kChunkBytes / sizeof(Bf16);
constexpr int kLineBytes = 128;
constexpr int kGroupWarps = 4;

int Thread() { return static_cast<int>(coordinates.thread.x); }

// The swizzle of rows of 32, 64 or 128 bytes is a function of the address, for TMA and for wgmma.
uint32_t Swizzled(uint32_t address, int row_bytes = kLineBytes) {
  return address ^ (address / kLineBytes * kChunkBytes % row_bytes);
}

// Counts a block's proxy fences.
using Time = int;

struct Copy {
  uint32_t to;
  const void* from;  // null: zeros
  bool by_tma;
};

struct Barrier {
  int arrivals = 0;  // in each phase
  int missing = 0;
  int bytes = 0;  // expected, less those that were started
  int parity = 0;
  Time fence = 0;  // the latest that its arrivals knew of
  // What the phase waits for: TMA's copies, and each thread's first so many.
  std::vector<Copy> boxes;
  std::vector<std::pair<int, size_t>> gathers;
};

// One warp's part of a wgmma: 16 rows.
struct Multiplication {
  Site site;
  int warp;
  Time proxy_fence;
  int n;
  uint64_t a;
  uint64_t b;
  std::array<Registers, kLanes> lanes;
  int group = 0;
};

struct WarpState {
  Time proxy_fence = 0;  // the latest that it knows of
  bool fenced = false;   // since the accumulators were last the threads' own
  int committed_groups = 0;
  std::deque<Multiplication> pending;
};

struct ThreadState {
  std::vector<Copy> copies;  // all that it started late
  size_t landed = 0;
};

struct Block {
  std::map<const void*, Barrier> barriers;
  std::map<int, ThreadState> threads;
  std::map<int, WarpState> warps;
  std::map<int, int> warpgroup_arrivals;
  Time now = 0;
  std::vector<Time> needed_fences;  // by chunk, up to the last that needs one
};

thread_local Block block;

WarpState& RunningWarp() { return block.warps[Thread() / kLanes]; }

bool IsLate() { return RunningOptions().copies == CopyTiming::kLate; }

// Whether the wait or fence takes effect.
bool Keeps(const Site& site) {
  if (Trace* trace = RunningOptions().trace) trace->hopper_waits.insert(site);
  return RunningOptions().dropped != site;
}

void NoteWrite(uint32_t address) {
  const size_t chunk = address / kChunkBytes;
  if (chunk >= block.needed_fences.size()) block.needed_fences.resize(chunk + 1);
  block.needed_fences[chunk] = block.now + 1;
}

// A chunk that wgmma or TMA may use, after that proxy fence. Null after a fault.
char* ThroughAsyncProxy(const Site& site, Time fence, uint32_t address) {
  char* chunk = SharedPointer(address);
  if (!CheckSharedChunk(site, chunk)) return nullptr;
  const size_t index = address / kChunkBytes;
  if (index >= block.needed_fences.size() || block.needed_fences[index] <= fence) return chunk;
  Fault(site, "no proxy fence follows an earlier write to this shared memory");
  return nullptr;
}

void Land(const Copy& copy) {
  if (copy.from != nullptr) {
    std::memcpy(SharedPointer(copy.to), copy.from, kChunkBytes);
  } else {
    std::memset(SharedPointer(copy.to), 0, kChunkBytes);
  }
  if (!copy.by_tma) NoteWrite(copy.to);
}

void Start(const Copy& copy, std::vector<Copy>& pending) {
  if (!IsLate()) return Land(copy);
  std::memset(SharedPointer(copy.to), kPoison, kChunkBytes);
  pending.push_back(copy);
}

// Ends the phase if it can end.
void Settle(Barrier& barrier) {
  if (barrier.missing > 0 || barrier.bytes != 0) return;
  for (const Copy& copy : std::exchange(barrier.boxes, {})) Land(copy);
  for (const auto& [index, count] : std::exchange(barrier.gathers, {})) {
    ThreadState& thread = block.threads[index];
    while (thread.landed < count) Land(thread.copies[thread.landed++]);
  }
  barrier.missing = barrier.arrivals;
  barrier.parity ^= 1;
}

// Null after a fault.
Barrier* BarrierAt(const Site& site, const void* address) {
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) {
    Fault(site, "the mbarrier is not initialised");
    return nullptr;
  }
  Settle(found->second);
  return &found->second;
}

// Reads the 16 values of one row of an operand, by its matrix descriptor.
bool ReadRow(const Multiplication& step, uint64_t descriptor, int row,
             uint16_t (&values)[MmaTile::kK]) {
  const auto field = [&](int first_bit) {
    return static_cast<uint32_t>(descriptor >> first_bit & 0x3fff) * kChunkBytes;
  };
  if (descriptor >> 46 != 1 << 16) {
    Fault(step.site, "only the 128-byte swizzle without a base offset is emulated");
    return false;
  }
  const uint32_t start = field(0) + row / 8 * field(32) + row % 8 * kLineBytes;
  for (int half = 0; half < 2; ++half) {
    const char* chunk =
        ThroughAsyncProxy(step.site, step.proxy_fence, Swizzled(start + half * kChunkBytes));
    if (chunk == nullptr) return false;
    std::memcpy(values + half * kChunkValues, chunk, kChunkBytes);
  }
  return true;
}

void Multiply(const Multiplication& step) {
  MmaTile tile;
  for (int m = 0; m < MmaTile::kM; ++m) {
    if (step.lanes[0].a != nullptr) {
      for (int k = 0; k < MmaTile::kK; k += 2) {
        const uint32_t pair = step.lanes[m % 8 * 4 + k % 8 / 2].a[k / 8 * 2 + m / 8];
        std::memcpy(&tile.a[m][k], &pair, sizeof(pair));
      }
    } else if (!ReadRow(step, step.a, step.warp % kGroupWarps * MmaTile::kM + m, tile.a[m])) {
      return;
    }
  }
  for (int first = 0; first < step.n; first += MmaTile::kN) {
    const auto sum = [&](int m, int n) -> float& {
      return step.lanes[m % 8 * 4 + n / 2].c[first / 2 + m / 8 * 2 + n % 2];
    };
    // Poison would send the whole tile down the slow path, for a result that is known.
    bool poisoned[MmaTile::kN];
    for (int n = 0; n < MmaTile::kN; ++n) {
      if (!ReadRow(step, step.b, first + n, tile.b[n])) return;
      poisoned[n] = IsNan(ToFloat(Bf16{tile.b[n][0]}));
      if (poisoned[n]) std::ranges::fill(tile.b[n], 0);
      for (int m = 0; m < MmaTile::kM; ++m) tile.c[m][n] = poisoned[n] ? 0 : sum(m, n);
    }
    tile.Multiply(RunningOptions().tensor_core);
    for (int n = 0; n < MmaTile::kN; ++n) {
      for (int m = 0; m < MmaTile::kM; ++m) sum(m, n) = poisoned[n] ? NAN : tile.c[m][n];
    }
  }
}

// All lanes meet, and then `act` runs once, with each lane's `operand`.
template <typename Operand, typename Act>
void AsWarp(const Site& site, const Operand& operand, Act act) {
  struct Call {
    Operand operand;
    Act act;
  } call{operand, act};
  const WarpInstruction instruction = [](const WarpOperands& calls, const Site& /*site*/) {
    std::array<Operand, kLanes> operands;
    for (int lane = 0; lane < kLanes; ++lane) {
      operands[lane] = static_cast<Call*>(calls[lane])->operand;
    }
    static_cast<Call*>(calls[0])->act(operands);
  };
  MeetWarp(site, instruction, &call);
}

template <typename Act>
void AsWarp(const Site& site, Act act) {
  AsWarp(site, Thread() / kLanes, [&](const std::array<int, kLanes>& warps) { act(warps[0]); });
}

}  // namespace

const char* Refusal(const BoxedMatrices& matrices) {
  if (matrices.matrices < 1 || matrices.rows < 1 || matrices.cols < 1) return "it is empty";
  if (matrices.box_rows < 1 || matrices.box_rows > 256) return "a box has 1 to 256 rows";
  if (matrices.box_cols != 16 && matrices.box_cols != 32 && matrices.box_cols != 64) {
    return "no swizzle has the width of its box";
  }
  const bool aligned = reinterpret_cast<uintptr_t>(matrices.data) % kChunkBytes == 0 &&
                       matrices.row_stride % kChunkValues == 0 &&
                       (matrices.matrices == 1 || matrices.matrix_stride % kChunkValues == 0);
  if (!aligned) return "a row is misaligned";
  return matrices.cols % kChunkValues != 0 ? "only rows of whole chunks are emulated" : nullptr;
}

cuda::TensorMap Encode(const BoxedMatrices& matrices) {
  cuda::TensorMap map{};
  std::memcpy(map.opaque, &matrices, sizeof(matrices));
  return map;
}

void StartBlock() { block = {}; }

void EndThread() {
  const auto thread = block.threads.find(Thread());
  if (thread != block.threads.end() && thread->second.landed < thread->second.copies.size()) {
    Fault(Here(), "a thread returned with copies in flight");
  }
}

void InitBarrier(const Site& site, void* barrier, int arrivals) {
  const auto* first = static_cast<const char*>(barrier);
  if (!CheckSharedChunk(site, first - reinterpret_cast<uintptr_t>(first) % kChunkBytes)) return;
  block.barriers[barrier] = {.arrivals = arrivals, .missing = arrivals};
}

void Arrive(const Site& site, void* barrier, int expected_bytes) {
  Barrier* state = BarrierAt(site, barrier);
  if (state == nullptr) return;
  if (--state->missing < 0) Fault(site, "more arrivals than the mbarrier's phase has");
  state->bytes += expected_bytes;
  state->fence = std::max(state->fence, RunningWarp().proxy_fence);
}

void ArriveAfterCopies(const Site& site, void* barrier) {
  Barrier* state = BarrierAt(site, barrier);
  if (state == nullptr) return;
  state->gathers.emplace_back(Thread(), block.threads[Thread()].copies.size());
  Arrive(site, barrier, 0);
}

void WaitForPhase(const Site& site, void* barrier, int parity) {
  if (!Keeps(site)) return;
  AsWarp(site, [&](int warp) {
    HoldWarpUntil([site, barrier, parity, warp] {
      const Barrier* state = BarrierAt(site, barrier);
      if (state == nullptr || state->parity == parity) return false;
      Time& fence = block.warps[warp].proxy_fence;
      fence = std::max(fence, state->fence);
      return true;
    });
  });
}

void SyncWarpgroup(const Site& site) {
  if (!Keeps(site)) return;
  AsWarp(site, [](int warp) {
    int& arrivals = block.warpgroup_arrivals[warp / kGroupWarps];
    const int enough = (arrivals++ / kGroupWarps + 1) * kGroupWarps;
    HoldWarpUntil([&arrivals, enough] { return arrivals >= enough; });
  });
}

void FenceAsyncProxy(const Site& site) {
  if (Keeps(site)) RunningWarp().proxy_fence = ++block.now;
}

void StartGather(const Site& site, void* shared, const void* global) {
  if (!CheckSharedChunk(site, shared)) return;
  if (global != nullptr && !CheckCopySource(site, global)) return;
  Start({SharedAddress(shared), global, /*by_tma=*/false}, block.threads[Thread()].copies);
}

void StartBox(const Site& site, void* shared, const cuda::TensorMap& map, Box box, void* barrier) {
  BoxedMatrices from;
  std::memcpy(&from, map.opaque, sizeof(from));
  if (Refusal(from) != nullptr) return Fault(site, "the tensor map was not made by MapTensor");
  const uint32_t start = SharedAddress(shared);
  if (start % kLineBytes != 0 || box.col % kChunkValues != 0) {
    return Fault(site, "a box is misaligned");
  }
  Barrier* state = BarrierAt(site, barrier);
  if (state == nullptr) return;
  const Time fence = RunningWarp().proxy_fence;
  const int row_bytes = from.box_cols * static_cast<int>(sizeof(Bf16));
  state->bytes -= from.box_rows * row_bytes;
  for (int offset = 0; offset < from.box_rows * row_bytes; offset += kChunkBytes) {
    const int row = box.row + offset / row_bytes;
    const int col = box.col + offset % row_bytes / kChunkBytes * kChunkValues;
    const Bf16* chunk = nullptr;
    if (std::min({box.matrix, row, col}) >= 0 && box.matrix < from.matrices && row < from.rows &&
        col < from.cols) {
      chunk = static_cast<const Bf16*>(from.data) + box.matrix * from.matrix_stride +
              row * from.row_stride + col;
      if (!CheckCopySource(site, chunk)) return;
    }
    const uint32_t to = Swizzled(start + offset, row_bytes);
    if (ThroughAsyncProxy(site, fence, to) == nullptr) return;
    Start({to, chunk, /*by_tma=*/true}, state->boxes);
  }
}

void StoreMatricesTransposed(const Site& site, void* row, const uint32_t* in) {
  using Operand = std::pair<void*, const uint32_t*>;
  AsWarp(site, Operand{row, in}, [&](const std::array<Operand, kLanes>& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      void* to = lanes[lane].first;
      if (!CheckSharedChunk(site, to)) return;
      uint16_t values[kChunkValues];
      for (int g = 0; g < kChunkValues; ++g) {
        values[g] = lanes[4 * g + lane % 8 / 2].second[lane / 8] >> (lane % 2 * 16);
      }
      std::memcpy(to, values, sizeof(values));
      NoteWrite(SharedAddress(to));
    }
  });
}

void FenceWgmma(const Site& site) {
  if (Keeps(site)) AsWarp(site, [](int warp) { block.warps[warp].fenced = true; });
}

void StartWgmma(const Site& site, int n, Registers registers, uint64_t a, uint64_t b) {
  const int warp = Thread() / kLanes;
  AsWarp(site, registers, [&](const std::array<Registers, kLanes>& lanes) {
    WarpState& state = block.warps[warp];
    if (!state.fenced) return Fault(site, "no wgmma.fence follows the threads' use of the sums");
    state.pending.push_back(
        {site, warp, state.proxy_fence, n, a, b, lanes, state.committed_groups});
    if (!IsLate()) Multiply(state.pending.back());
  });
}

void CommitWgmma(const Site& site) {
  AsWarp(site, [](int warp) { ++block.warps[warp].committed_groups; });
}

void WaitForWgmma(const Site& site, int pending) {
  if (!Keeps(site)) return;
  AsWarp(site, [pending](int warp) {
    WarpState& state = block.warps[warp];
    while (!state.pending.empty() &&
           state.pending.front().group < state.committed_groups - pending) {
      if (IsLate()) Multiply(state.pending.front());
      state.pending.pop_front();
    }
    state.fenced &= !state.pending.empty();
  });
}

}  // namespace lockstep::emulator::hopper
