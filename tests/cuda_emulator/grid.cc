#include "tests/cuda_emulator/grid.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/cuda_emulator/fiber.h"
#include "tests/cuda_emulator/hopper.h"
#include "tests/cuda_emulator/memory.h"

namespace lockstep::emulator {
namespace {

struct PendingCopy {
  void* shared;
  const void* global;  // null: zeros
  int group;

  void Land() const {
    if (global != nullptr) {
      std::memcpy(shared, global, kChunkBytes);
    } else {
      std::memset(shared, 0, kChunkBytes);
    }
  }
};

// Where a thread waits.
struct Stop {
  const Site* site = nullptr;             // null: it has returned
  WarpInstruction instruction = nullptr;  // null at a barrier

  bool operator==(const Stop& other) const {
    if (site == nullptr || other.site == nullptr) return site == other.site;
    return instruction == other.instruction && site->line == other.site->line &&
           (site->file.data() == other.site->file.data() || site->file == other.site->file);
  }
};

void ThreadMain();

struct Thread {
  explicit Thread(int index) : fiber(ThreadMain, index), index(index) {}

  Fiber fiber;
  int index;
  Thread* next = nullptr;  // the lane that runs after this one
  Stop stop;
  void* operands = nullptr;
  std::vector<PendingCopy> copies;
  int committed_groups = 0;
  bool has_awaited = false;
};

struct Warp {
  std::vector<Thread*> lanes;  // that have not returned, in running order
  bool at_barrier = false;
  std::function<bool()> ready;  // null unless it is held

  bool CanRun() const { return !at_barrier && (!ready || ready()); }
};

// What a host thread keeps from launch to launch. Its fibers never move to another.
struct Multiprocessor {
  Fiber scheduler;
  std::deque<Thread> threads;
  GuardedPages shared{cuda::kHopperSharedBytes};
};

std::string NameOf(const Site& site) {
  return absl::StrFormat("%s:%d", site.file.substr(site.file.rfind('/') + 1), site.line);
}

class Launch {
 public:
  Launch(const cuda::KernelCall& call, const cuda::LaunchShape& shape, const GridRun& run,
         const Options& options, GlobalMemory& memory, Multiprocessor& multiprocessor)
      : call_(call),
        shape_(shape),
        options_(options),
        memory_(memory),
        multiprocessor_(multiprocessor),
        shared_(multiprocessor.shared.Tail(shape.shared_bytes, kChunkBytes)),
        random_(options.seed << 32 ^ run.number),
        guards_start_(run.guards_start) {}

  std::string Run() {
    std::deque<Thread>& threads = multiprocessor_.threads;
    while (std::ssize(threads) < shape_.threads) threads.emplace_back(threads.size());
    coordinates.block_size = {static_cast<unsigned>(shape_.threads), 1};
    coordinates.grid_size = {static_cast<unsigned>(shape_.blocks),
                             static_cast<unsigned>(shape_.blocks_y)};
    std::vector<unsigned> blocks(static_cast<size_t>(shape_.blocks) * shape_.blocks_y);
    std::iota(blocks.begin(), blocks.end(), 0);
    Arrange(blocks);
    if (guards_start_) memory_.SetOpen(false);
    for (size_t i = 0; i < blocks.size() && fault_.empty(); ++i) {
      coordinates.block = {blocks[i] % shape_.blocks, blocks[i] / shape_.blocks};
      RunBlock();
    }
    EndGuard();
    if (options_.trace != nullptr) options_.trace->copied_bytes[call_.name] += copied_bytes_;
    // Threads that stopped in the middle of the kernel cannot serve again.
    if (!fault_.empty()) threads.clear();
    return fault_;
  }

  // These run on a thread's fiber.

  void RunKernel() {
    call_.invoke(call_.kernel, call_.params);
    if (!running_->has_awaited) Fault(Here(), "a thread returned without AwaitEarlierKernels");
    hopper::EndThread();
  }

  // The guard ends once the whole block is here.
  void AwaitEarlierKernels(const Site& site) {
    running_->has_awaited = true;
    if (guards_start_) StopAt({&site, nullptr}, nullptr);
  }

  void Prefetch(const Site& site, const void* global, int bytes) {
    if (!IsAligned(global) || bytes % kChunkBytes != 0) Fault(site, "a misaligned prefetch");
    if (!options_.lent && !memory_.Holds(global, bytes)) {
      Fault(site, "a prefetch outside any allocation");
    }
    if (options_.trace != nullptr) options_.trace->prefetched_bytes += bytes;
  }

  void ReadEarly(void* to, const void* global, size_t bytes) {
    const bool closed = guards_start_ && memory_.Holds(global, bytes);
    if (closed) memory_.SetOpen(global, true);
    std::memcpy(to, global, bytes);
    if (closed) memory_.SetOpen(global, false);
  }

  void StopAt(Stop stop, void* operands) {
    Thread& thread = *running_;
    thread.stop = stop;
    thread.operands = operands;
    HandOver(thread.fiber, thread.next);
  }

  bool IsDropped(const Site& site) const { return options_.dropped == site; }

  void StartCopy(const Site& site, void* shared, const void* global, bool valid) {
    if (!CheckSharedChunk(site, shared)) return;
    if (valid && !CheckCopySource(site, global)) return;
    const PendingCopy copy{shared, valid ? global : nullptr, running_->committed_groups};
    if (options_.copies == CopyTiming::kEager) return copy.Land();
    std::memset(shared, kPoison, kChunkBytes);
    running_->copies.push_back(copy);
  }

  void CommitCopies() { ++running_->committed_groups; }

  void WaitForCopies(const Site& site, int pending) {
    if (options_.trace != nullptr) options_.trace->copy_waits.insert(site);
    std::vector<PendingCopy>& copies = running_->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < running_->committed_groups - pending; ++copy) {
      copy->Land();
    }
    copies.erase(copies.begin(), copy);
  }

  void* SharedMemory(const Site& site, size_t bytes) {
    if (bytes <= shape_.shared_bytes) return shared_;
    Fault(site, "the launch has too little shared memory");
    // The kernel runs on to its next meeting, and needs room until then.
    return multiprocessor_.shared.Tail(cuda::kHopperSharedBytes, kChunkBytes);
  }

  bool CheckSharedChunk(const Site& site, const void* chunk) {
    const char* first = static_cast<const char*>(chunk);
    const bool inside = first >= shared_ && first + kChunkBytes <= shared_ + shape_.shared_bytes;
    if (inside && IsAligned(chunk)) return true;
    Fault(site, inside ? "misaligned address in shared memory" : "address outside shared memory");
    return false;
  }

  bool CheckCopySource(const Site& site, const void* chunk) {
    if (!running_->has_awaited) {
      Fault(site, "cp.async before AwaitEarlierKernels");
    } else if (!IsAligned(chunk) || !(options_.lent || memory_.Holds(chunk, kChunkBytes))) {
      Fault(site, "cp.async from a misaligned address, or from outside any allocation");
    } else {
      copied_bytes_ += kChunkBytes;
      return true;
    }
    return false;
  }

  char* SharedOrigin() const { return multiprocessor_.shared.begin(); }
  void HoldWarpUntil(std::function<bool()> ready) { running_warp_->ready = std::move(ready); }

  void Fault(const Site& site, const std::string& what) {
    if (!fault_.empty()) return;
    fault_ = absl::StrFormat("%s: block (%d, %d): %s: %s", call_.name, coordinates.block.x,
                             coordinates.block.y, NameOf(site), what);
  }

  const Options& options() const { return options_; }

 private:
  static bool IsAligned(const void* chunk) {
    return reinterpret_cast<uintptr_t>(chunk) % kChunkBytes == 0;
  }

  template <typename T>
  void Arrange(std::vector<T>& ascending) {
    if (options_.order == Order::kBackward) std::reverse(ascending.begin(), ascending.end());
    if (options_.order == Order::kRandom) std::shuffle(ascending.begin(), ascending.end(), random_);
  }

  // Lanes hand over to each other directly, and the last to the scheduler.
  void HandOver(Fiber& from, Thread* next) {
    running_ = next;
    if (next != nullptr) coordinates.thread.x = next->index;
    from.SwitchTo(next != nullptr ? next->fiber : multiprocessor_.scheduler);
  }

  void EndGuard() {
    if (std::exchange(guards_start_, false)) memory_.SetOpen(true);
  }

  void RunBlock() {
    std::memset(shared_, kPoison, shape_.shared_bytes);
    hopper::StartBlock();
    std::vector<Warp> warps((shape_.threads + kLanes - 1) / kLanes);
    for (int i = 0; i < shape_.threads; ++i) {
      Thread& thread = multiprocessor_.threads[i];
      thread.copies.clear();
      warps[i / kLanes].lanes.push_back(&thread);
      thread.committed_groups = 0;
      thread.has_awaited = false;
    }
    for (Warp& warp : warps) Arrange(warp.lanes);
    Arrange(warps);

    while (!warps.empty()) {
      if (!RunToBarrier(warps)) return;
      for (Warp& warp : warps) {
        warp.at_barrier = false;
        const Stop& stop = warp.lanes[0]->stop;
        if (!CheckTogether(warps[0].lanes[0]->stop, stop, "warps")) return;
        if (options_.trace != nullptr && !guards_start_) {
          options_.trace->barriers.insert(*stop.site);
        }
      }
      if (!warps.empty() && warps[0].lanes[0]->has_awaited) EndGuard();
      if (options_.order == Order::kRandom) Arrange(warps);
    }
  }

  // Drops the warps that return. False after a fault.
  bool RunToBarrier(std::vector<Warp>& warps) {
    for (;;) {
      bool ran = false;
      for (Warp& warp : warps) {
        if (warp.CanRun()) {
          RunUntilHeld(warp);
          ran = true;
        }
        if (!fault_.empty()) return false;
      }
      std::erase_if(warps, [](const Warp& warp) { return warp.lanes.empty(); });
      const auto held = std::ranges::find(warps, false, &Warp::at_barrier);
      if (held == warps.end()) return true;
      if (!ran) {
        Fault(*held->lanes[0]->stop.site, "deadlock: no warp can end this wait");
        return false;
      }
      if (options_.order == Order::kRandom) Arrange(warps);
    }
  }

  void RunUntilHeld(Warp& warp) {
    running_warp_ = &warp;
    std::vector<Thread*>& lanes = warp.lanes;
    for (size_t i = 0; i < lanes.size(); ++i) {
      lanes[i]->next = i + 1 < lanes.size() ? lanes[i + 1] : nullptr;
    }
    while (fault_.empty()) {
      warp.ready = nullptr;
      HandOver(multiprocessor_.scheduler, lanes[0]);
      std::erase_if(lanes, [](const Thread* lane) { return lane->stop.site == nullptr; });
      if (lanes.empty()) return;
      const Stop stop = lanes[0]->stop;
      WarpOperands operands{};
      for (const Thread* lane : lanes) {
        if (!CheckTogether(stop, lane->stop, "lanes")) return;
        operands[lane->index % kLanes] = lane->operands;
      }
      warp.at_barrier = stop.instruction == nullptr;
      if (warp.at_barrier) return;
      if (lanes.size() != kLanes) return Fault(*stop.site, "some of the warp's lanes are missing");
      stop.instruction(operands, *stop.site);
      // In a random order, even a wait that is over may let others go first.
      if (warp.ready &&
          (!warp.ready() || (options_.order == Order::kRandom && random_() % 2 == 0))) {
        return;
      }
    }
  }

  bool CheckTogether(const Stop& one, const Stop& other, const char* who) {
    if (one == other) return true;
    Fault(*one.site, absl::StrFormat("deadlock: other %s wait at %s", who, NameOf(*other.site)));
    return false;
  }

  const cuda::KernelCall& call_;
  const cuda::LaunchShape& shape_;
  const Options& options_;
  GlobalMemory& memory_;
  Multiprocessor& multiprocessor_;
  char* shared_;
  std::mt19937_64 random_;
  bool guards_start_;
  int64_t copied_bytes_ = 0;
  Thread* running_ = nullptr;
  Warp* running_warp_ = nullptr;
  std::string fault_;
};

constinit thread_local Launch* launch = nullptr;

void ThreadMain() {
  for (;;) {
    launch->RunKernel();
    launch->StopAt({}, nullptr);
  }
}

}  // namespace

std::string RunGrid(const cuda::KernelCall& call, const cuda::LaunchShape& shape,
                    const GridRun& run, const Options& options, GlobalMemory& memory) {
  thread_local Multiprocessor multiprocessor;
  Launch this_launch(call, shape, run, options, memory, multiprocessor);
  launch = &this_launch;
  std::string fault = this_launch.Run();
  launch = nullptr;
  return fault;
}

void MeetWarp(const Site& site, WarpInstruction instruction, void* operands) {
  launch->StopAt({&site, instruction}, operands);
}

void HoldWarpUntil(std::function<bool()> ready) { launch->HoldWarpUntil(std::move(ready)); }

void MeetBlock(const Site& site) {
  if (!launch->IsDropped(site)) launch->StopAt({&site, nullptr}, nullptr);
}

void AwaitEarlierKernels(const Site& site) { launch->AwaitEarlierKernels(site); }

void Prefetch(const Site& site, const void* global, int bytes) {
  launch->Prefetch(site, global, bytes);
}

void ReadEarly(void* to, const void* global, size_t bytes) { launch->ReadEarly(to, global, bytes); }

void StartCopy(const Site& site, void* shared, const void* global, bool valid) {
  launch->StartCopy(site, shared, global, valid);
}

void CommitCopies() { launch->CommitCopies(); }

void WaitForCopies(const Site& site, int pending) {
  if (!launch->IsDropped(site)) launch->WaitForCopies(site, pending);
}

void* SharedMemory(const Site& site, size_t bytes) { return launch->SharedMemory(site, bytes); }

bool CheckSharedChunk(const Site& site, const void* chunk) {
  return launch->CheckSharedChunk(site, chunk);
}

bool CheckCopySource(const Site& site, const void* chunk) {
  return launch->CheckCopySource(site, chunk);
}

uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(static_cast<const char*>(shared) - launch->SharedOrigin());
}

char* SharedPointer(uint32_t address) { return launch->SharedOrigin() + address; }

void Fault(const Site& site, const char* what) { launch->Fault(site, what); }

const Options& RunningOptions() { return launch->options(); }

}  // namespace lockstep::emulator
