// std::mutex with Abseil's thread annotations, which Clang checks in .ci/lint. It is not
// absl::Mutex because ThreadSanitizer cannot see into Debian's build of that.
//
// Clang looks at a lambda apart from the function around it. One that runs under a lock, such as a
// predicate, must say so: [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return ready_; }
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "absl/base/thread_annotations.h"

namespace lockstep {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  // For code that a holder reaches through a callback, which Clang cannot follow. It checks
  // nothing.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class CondVar;

  std::mutex mutex_;
};

// Holds a mutex to the end of its scope. After Unlock it no longer touches the mutex, which another
// thread may then destroy.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : held_(&mutex) {
    mutex.Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {
    if (held_ != nullptr) held_->Unlock();
  }

  void Unlock() ABSL_UNLOCK_FUNCTION() {
    held_->Unlock();
    held_ = nullptr;
  }

 private:
  Mutex* held_;
};

// A wait releases the mutex while it sleeps, and holds it when it calls `ready` and on return.
class CondVar {
 public:
  template <typename Predicate>
  void Wait(Mutex& mutex, Predicate ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Borrowed held(mutex);
    changed_.wait(held.lock, ready);
  }

  // These two return false if the time ran out first.
  template <typename Predicate>
  bool WaitUntil(Mutex& mutex, std::chrono::steady_clock::time_point deadline, Predicate ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Borrowed held(mutex);
    return changed_.wait_until(held.lock, deadline, ready);
  }
  template <typename Predicate>
  bool WaitFor(Mutex& mutex, std::chrono::steady_clock::duration timeout, Predicate ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return WaitUntil(mutex, std::chrono::steady_clock::now() + timeout, ready);
  }

  void NotifyOne() { changed_.notify_one(); }
  void NotifyAll() { changed_.notify_all(); }

 private:
  // The caller's hold on a mutex, in the form that the standard library waits with.
  struct Borrowed {
    explicit Borrowed(Mutex& mutex) : lock(mutex.mutex_, std::adopt_lock) {}
    ~Borrowed() { lock.release(); }

    std::unique_lock<std::mutex> lock;
  };

  std::condition_variable changed_;
};

// For a std::jthread that looks at something now and then. Returns false, at once, on a stop.
inline bool SleepUnlessStopped(const std::stop_token& stop,
                               std::chrono::steady_clock::duration time) {
  std::mutex unshared;
  std::unique_lock lock(unshared);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace lockstep
