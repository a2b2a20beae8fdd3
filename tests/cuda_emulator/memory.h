#pragma once

#include <cstddef>
#include <map>
#include <memory>

namespace lockstep::emulator {

// Every byte of memory that nobody has written: NaN in both float types, and -1 as an index.
inline constexpr unsigned char kPoison = 0xff;

// Poisoned pages between two that fault. They cost nothing until they are written.
class GuardedPages {
 public:
  explicit GuardedPages(size_t bytes);
  GuardedPages(const GuardedPages&) = delete;
  GuardedPages& operator=(const GuardedPages&) = delete;
  ~GuardedPages();

  // The last `bytes` or a few more, so that an overrun soon meets the guard.
  char* Tail(size_t bytes, size_t alignment) const;
  char* begin() const { return begin_; }
  char* end() const { return begin_ + size_; }
  void SetAccessible(bool accessible) const;

 private:
  char* begin_;
  size_t size_;
};

// A GPU's allocations. Host code that touches one while they are closed crashes, as it would on a
// real GPU.
class GlobalMemory {
 public:
  explicit GlobalMemory(size_t capacity) : free_(capacity) {}

  size_t free() const { return free_; }
  // Closed. Null if it does not fit.
  void* Allocate(size_t bytes);
  // False if the slack between the allocation and its guard page was written.
  bool Free(void* memory);
  // Whether one allocation holds all of the range.
  bool Holds(const void* memory, size_t bytes) const;
  void SetOpen(bool open);
  // The same for the one allocation that holds `memory`.
  void SetOpen(const void* memory, bool open);

 private:
  struct Allocation {
    std::unique_ptr<GuardedPages> pages;
    size_t bytes;
  };

  size_t free_;
  std::map<const char*, Allocation> allocations_;
};

}  // namespace lockstep::emulator
