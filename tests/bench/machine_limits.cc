// Measures the two limits that the speed of a CPU backend is judged by.
//
//   $ machine_limits THREADS
//   {"read_gb_per_s": 24.1, "burst_read_gb_per_s": 25.0, "fma_gflop_per_s": 170.3,
//    "peak_gflop_per_s": 170.3, "target": "AVX2"}
//
// The bandwidth is the median of the best of several access patterns. The burst is the fastest
// single run, which is far higher where other tenants share the memory. The FMA peak is a best run.
// The overall peak also counts AVX512-BF16's dot instruction, where the CPU has it.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

// SSE has no fused multiply-add, and SVE's vectors cannot be put in arrays.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/bench/machine_limits.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

// Returns the number of floating-point operations.
double RunFmaChains(int steps) {
  constexpr int kChains = HWY_ARCH_X86 && HWY_MAX_BYTES < 64 ? 12 : 24;
  const hn::ScalableTag<float> tag;
  volatile float opaque = 0.5f;
  const auto factor = hn::Set(tag, opaque);
  hn::Vec<decltype(tag)> chains[kChains];
  for (auto& chain : chains) chain = hn::Set(tag, opaque);
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (auto& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  for (const auto& chain : chains) opaque = hn::GetLane(hn::SumOfLanes(tag, chain));
  return 2.0 * kChains * hn::Lanes(tag) * steps;
}

// Reads `streams` equal parts of the words side by side, and prefetches `ahead` words on, if any.
void ReadWords(const uint64_t* words, size_t count, int streams, int ahead) {
  constexpr size_t kLineWords = 8;
  const hn::CappedTag<uint64_t, kLineWords> tag;
  const size_t length = count / streams;
  auto seen = hn::Zero(tag);
  for (size_t i = 0; i < length; i += kLineWords) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint64_t* line = words + stream * length + i;
      if (ahead > 0) __builtin_prefetch(line + ahead);
      auto bits = hn::Load(tag, line);
      for (size_t j = hn::Lanes(tag); j < kLineWords; j += hn::Lanes(tag)) {
        bits = hn::Or(bits, hn::Load(tag, line + j));
      }
      seen = hn::Xor(seen, bits);
    }
  }
  [[maybe_unused]] volatile uint64_t sink = hn::GetLane(hn::SumOfLanes(tag, seen));
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {
namespace {

HWY_EXPORT(TargetName);
HWY_EXPORT(RunFmaChains);
HWY_EXPORT(ReadWords);

constexpr size_t kMebibyte = size_t{1} << 20;

// The amount a second, in billions, of each of `runs` runs of work(thread) on all threads at once.
// `work` returns its amount, which is the same on every thread.
std::vector<double> Rates(int threads, int runs, const std::function<double(int)>& work) {
  std::barrier together(threads);
  std::vector<double> rates;
  const auto take_part = [&](int thread) {
    for (int run = 0; run < runs; ++run) {
      // Two meetings, so that no thread starts before the clock has been read.
      together.arrive_and_wait();
      const auto start = std::chrono::steady_clock::now();
      together.arrive_and_wait();
      const double amount = work(thread) * threads;
      together.arrive_and_wait();
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      if (thread == 0) rates.push_back(amount / time.count() * 1e-9);
    }
  };
  std::vector<std::thread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(take_part, thread);
  take_part(0);
  for (std::thread& other : others) other.join();
  std::ranges::sort(rates);
  return rates;
}

struct Bandwidth {
  double sustained = 0;
  double burst = 0;
};

// Zeros if there is not enough memory.
Bandwidth ReadBandwidth(int threads) {
  // Far beyond the caches, which grow with the number of cores.
  const size_t share = std::max(64, 1024 / threads) * kMebibyte;
  const size_t bytes = share * threads;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return {};
  madvise(memory, bytes, MADV_HUGEPAGE);
  const size_t words = share / sizeof(uint64_t);
  const auto part = [&](int thread) { return static_cast<uint64_t*>(memory) + thread * words; };

  // Pages that were never written are all the same page.
  Rates(threads, 1, [&](int thread) {
    std::memset(part(thread), 1, share);
    return 0.0;
  });
  Bandwidth best;
  for (const int streams : {1, 2, 4, 8, 16}) {
    for (const int ahead : {0, 64, 256}) {
      const std::vector<double> rates = Rates(threads, 9, [&](int thread) {
        HWY_DYNAMIC_DISPATCH(ReadWords)(part(thread), words, streams, ahead);
        return static_cast<double>(share);
      });
      best = {std::max(best.sustained, rates[rates.size() / 2]),
              std::max(best.burst, rates.back())};
    }
  }
  munmap(memory, bytes);
  return best;
}

double FmaPeak(int threads) {
  return Rates(threads, 20, [](int) { return HWY_DYNAMIC_DISPATCH(RunFmaChains)(10'000'000); })
      .back();
}

#if HWY_ARCH_X86_64
// RunFmaChains with vdpbf16ps, which does two multiply-adds in a lane.
[[gnu::target("avx512f,avx512bf16")]] double RunDotChains(int steps) {
  constexpr int kChains = 24;
  volatile float opaque = 0.3f;
  const auto factors = reinterpret_cast<__m512bh>(_mm512_set1_ps(opaque));
  __m512 chains[kChains];
  for (__m512& chain : chains) chain = _mm512_set1_ps(opaque);
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (__m512& chain : chains) chain = _mm512_dpbf16_ps(chain, factors, factors);
  }
  for (const __m512& chain : chains) opaque = chain[0];
  return 4.0 * kChains * 16 * steps;
}

double DotPeak(int threads) {
  if (__builtin_cpu_supports("avx512bf16") == 0) return 0;
  return Rates(threads, 20, [](int) { return RunDotChains(10'000'000); }).back();
}
#else
double DotPeak(int /*threads*/) { return 0; }
#endif

int Main(int argc, char** argv) {
  char* end = nullptr;
  const int64_t threads = argc == 2 ? std::strtol(argv[1], &end, 10) : 0;
  if (threads < 1 || threads > 1024 || *end != '\0') {
    std::fputs("usage: machine_limits THREADS (1 to 1024)\n", stderr);
    return 2;
  }
  const char* target = HWY_DYNAMIC_DISPATCH(TargetName)();
  const Bandwidth bandwidth = ReadBandwidth(threads);
  if (bandwidth.burst == 0) {
    std::perror("machine_limits: cannot allocate the buffer to read");
    return 1;
  }
  const double fma = FmaPeak(threads);
  std::printf(R"({"read_gb_per_s": %.2f, "burst_read_gb_per_s": %.2f, "fma_gflop_per_s": %.1f, )"
              R"("peak_gflop_per_s": %.1f, "target": "%s"})"
              "\n",
              bandwidth.sustained, bandwidth.burst, fma, std::max(fma, DotPeak(threads)), target);
  return 0;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc, argv); }
#endif
