#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>

namespace lockstep::cpu {
namespace {

// Long enough to bridge the serial work between two ops, or two steps: a wake-up costs as much.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr int kPollsPerYield = 64;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <typename Condition>
void ThreadPool::Signal::Await(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int poll = 0; poll < kPollsPerYield; ++poll) {
      if (condition()) return;
      Pause();
    }
    // With more threads than cores, the one that we wait for may need this core.
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);

  const MutexLock lock(mutex_);
  ++sleepers_;
  wake_.Wait(mutex_, condition);
  --sleepers_;
}

void ThreadPool::Signal::Notify() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it waits.
  mutex_.Lock();
  mutex_.Unlock();
  wake_.NotifyAll();
}

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  workers_.reserve(threads - 1);
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { Serve(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  started_.Notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::RunErased(const Loop& loop, const void* body, Call call) {
  if (loop.count == 0) return;
  if (threads_ == 1 || loop.count <= loop.min_chunk) {
    call(body, 0, loop.count, 0);
    return;
  }
  body_ = body;
  call_ = call;
  count_ = loop.count;
  min_chunk_.store(loop.min_chunk, std::memory_order_relaxed);
  max_chunk_.store(loop.max_chunk, std::memory_order_relaxed);
  unfinished_.store(loop.count, std::memory_order_relaxed);
  untaken_ = loop.count;
  started_.Notify();
  TakeChunks(0);
  finished_.Await([this] { return unfinished_ == 0; });
}

void ThreadPool::Serve(int thread) {
  while (!stopping_) {
    started_.Await([this] { return untaken_ > 0 || stopping_; });
    TakeChunks(thread);
  }
}

// A worker that stalls here may size a chunk by one loop's limits and take it from the next loop.
// That is harmless: the exchange succeeds only if as many items are left, and any size is correct.
void ThreadPool::TakeChunks(int thread) {
  for (int left = untaken_; left > 0;) {
    const int share = std::min(left / (2 * threads_), max_chunk_.load(std::memory_order_relaxed));
    const int size = std::min(left, std::max(share, min_chunk_.load(std::memory_order_relaxed)));
    if (!untaken_.compare_exchange_weak(left, left - size)) continue;
    call_(body_, count_ - left, count_ - left + size, thread);
    if (unfinished_.fetch_sub(size) == size) finished_.Notify();
    left = untaken_;
  }
}

}  // namespace lockstep::cpu
