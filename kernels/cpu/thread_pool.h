// Shares a loop among threads.
#pragma once

#include <atomic>
#include <limits>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace lockstep::cpu {

// The items [0, count) are handed out in ascending chunks, which shrink towards the end so that
// the threads finish together.
struct Loop {
  int count = 0;
  int min_chunk = 1;  // a loop that is no longer than this runs on the calling thread
  int max_chunk = std::numeric_limits<int>::max();  // a hint, for items of unequal cost
};

// The caller works too, and waits only for chunks that were taken, so a worker that the system has
// not scheduled delays nothing. Idle threads spin briefly and then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller is one of them
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(begin, end, thread) on chunks that cover the loop once, and returns when all are
  // done. Calls that overlap in time differ in `thread`, which is below threads(). One thread at a
  // time may call Run, and `body` may not.
  template <typename Body>
  void Run(const Loop& loop, const Body& body) {
    RunErased(loop, &body, [](const void* erased, int begin, int end, int thread) {
      (*static_cast<const Body*>(erased))(begin, end, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int begin, int end, int thread);

  // Where threads wait for a condition on sequentially consistent atomics.
  class Signal {
   public:
    template <typename Condition>
    void Await(const Condition& condition);
    void Notify();  // after the condition has come true

   private:
    std::atomic<int> sleepers_ = 0;
    Mutex mutex_;
    CondVar wake_;
  };

  void RunErased(const Loop& loop, const void* body, Call call);
  void Serve(int thread);
  void TakeChunks(int thread);

  const int threads_;

  // The current loop. A worker reads the plain members only while it holds a chunk.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  std::atomic<int> min_chunk_ = 1;
  std::atomic<int> max_chunk_ = 1;
  std::atomic<int> untaken_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;

  Signal started_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

}  // namespace lockstep::cpu
