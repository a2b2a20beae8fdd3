// What a CPU kernel has besides its arguments: an arithmetic, threads and scratch memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "kernels/backend.h"
#include "kernels/cpu/bf16_dot.h"
#include "kernels/cpu/thread_pool.h"

namespace lockstep::cpu {

inline constexpr int kCacheLine = 64;

constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }
constexpr int RoundUp(int a, int multiple) { return CeilDiv(a, multiple) * multiple; }

// Asks for memory that will soon be used, where the hardware cannot foresee it.
inline void Prefetch(const void* data, int bytes) {
  for (int offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(data) + offset, 0, 2);
  }
}

// Cuts uninitialised arrays out of a block of memory. Without a block it only measures them.
class Arena {
 public:
  explicit Arena(std::byte* block = nullptr) : block_(block) {}

  template <typename T>
  T* Take(size_t count) {
    T* array = block_ == nullptr ? nullptr : reinterpret_cast<T*>(block_ + used_);
    used_ += (count * sizeof(T) + kCacheLine - 1) / kCacheLine * kCacheLine;
    return array;
  }
  size_t used() const { return used_; }

 private:
  std::byte* block_;
  size_t used_ = 0;
};

// Memory that ops use in turn. It grows to the greatest need so far, so a steady state allocates
// nothing. A `layout` is a function that takes arrays from an Arena and returns them.
class Scratch {
 public:
  explicit Scratch(int copies) : copies_(copies) {}

  // Makes room for `layout` in every copy. Earlier arrays become invalid.
  template <typename Layout>
  void Reserve(const Layout& layout) {
    Arena measure;
    layout(measure);
    if (measure.used() <= bytes_per_copy_) return;
    bytes_per_copy_ = std::max(measure.used(), 2 * bytes_per_copy_);
    memory_.reset(static_cast<std::byte*>(::operator new(copies_ * bytes_per_copy_, kAlignment)));
  }

  template <typename Layout>
  auto Get(const Layout& layout, int copy = 0) const {
    Arena arena(memory_.get() + copy * bytes_per_copy_);
    return layout(arena);
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(std::byte* memory) const { ::operator delete(memory, kAlignment); }
  };

  size_t copies_;
  size_t bytes_per_copy_ = 0;
  std::unique_ptr<std::byte, Free> memory_;
};

struct Context {
  Context(Arithmetic arithmetic, int threads)
      : arithmetic(arithmetic), pool(threads), per_thread(threads), shared(1) {}

  // Tensor cores take no part in fp32.
  Arithmetic ArithmeticOf(DType dtype) const {
    return dtype == DType::kBf16 ? arithmetic : Arithmetic::kFma;
  }

  const Arithmetic arithmetic;
  DotChoice dot;
  ThreadPool pool;
  Scratch per_thread;
  Scratch shared;
};

// A loop over items that each take about `cycles`, in chunks that repay handing them out.
constexpr Loop LoopOver(int count, int64_t cycles) {
  constexpr int64_t kChunkCycles = 8192;
  return {.count = count, .min_chunk = static_cast<int>(kChunkCycles / (cycles + 1)) + 1};
}

}  // namespace lockstep::cpu
