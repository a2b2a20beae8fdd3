// What the benchmarks of single kernels share.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/cpu/cpu_backend.h"

namespace lockstep {

inline constexpr int64_t kBeyondCache = int64_t{512} << 20;
inline constexpr DType kBf16 = DType::kBf16;
inline constexpr int kBlockSize = 16;

inline CpuOptions Options() {
  const char* threads = std::getenv("LOCKSTEP_THREADS");
  const char* target = std::getenv("LOCKSTEP_CPU_TARGET");
  const char* arithmetic = std::getenv("LOCKSTEP_ARITHMETIC");
  CpuOptions options{threads != nullptr ? std::stoi(threads)
                                        : static_cast<int>(std::thread::hardware_concurrency()),
                     target != nullptr ? target : ""};
  if (arithmetic == nullptr) return options;
  options.arithmetic = Arithmetic::kUnknown;  // which the backend refuses
  for (const Arithmetic each : {Arithmetic::kFma, Arithmetic::kHopper, Arithmetic::kAmpere}) {
    if (std::string_view(arithmetic) == NameOf(each)) options.arithmetic = each;
  }
  return options;
}

// A backend, and random data in its memory.
class Bench {
 public:
  explicit Bench(benchmark::State& state)
      : state_(state), backend_(MakeCpuBackend(Options()).value()) {
    backend_->device().UseBf16Dot(DotUse::kWhereFaster);
    state.SetLabel(backend_->device().Description());
  }

  Backend* operator->() { return backend_.get(); }
  std::mt19937& random() { return random_; }

  // Normal values. They repeat, since generating them all would take longer than the benchmark.
  Matrix Noise(int rows, int cols, DType dtype = kBf16, float deviation = 1) {
    const int64_t count = int64_t{rows} * cols;
    const Matrix flat = Matrix::Dense(Allocate(count, dtype), dtype, 1, 0);
    const int64_t period = std::min<int64_t>(count, 200'003);
    std::normal_distribution<float> normal(0, deviation);
    for (int i = 0; i < period; ++i) flat.Set(0, i, normal(random_));
    for (int64_t i = period; i < count; i += period) {
      std::memcpy(flat.Address(0, i), flat.data, std::min(period, count - i) * SizeOf(dtype));
    }
    return Matrix::Dense(flat.data, dtype, rows, cols);
  }

  const float* Floats(int count, float deviation = 1) {
    return static_cast<const float*>(Noise(1, count, DType::kF32, deviation).data);
  }

  Weight Weights(int groups, int rows, int cols, bool packed = true) {
    const int64_t size = packed ? backend_->packer().PackedSize(rows, cols) : int64_t{rows} * cols;
    const Matrix host = Noise(packed ? rows : groups * rows, cols, kBf16, 0.02f);
    if (!packed) return {host.data, kBf16, groups, rows, cols, size, false};
    const Weight weight{Allocate(groups * size, kBf16), kBf16, groups, rows, cols, size, true};
    for (int group = 0; group < groups; ++group) {
      backend_->packer().WriteWeight(weight, group, 0, host);
    }
    return weight;
  }

  // E4M3 codes are those of normal values, scaled as a quantiser would.
  Weight Quantized(int groups, int rows, int cols, Quantization blocks) {
    if (!blocks.enabled()) return Weights(groups, rows, cols);
    blocks.block_cols = std::min(blocks.block_cols, cols);
    const bool fp8 = blocks.encoding == Encoding::kE4m3;
    std::vector<uint8_t> codes(rows * blocks.CodeBytes(cols));
    std::vector<float> magnitudes(0x7e);
    for (int code = 0; code < 0x7e; ++code) magnitudes[code] = E4m3ToFloat(code);
    std::normal_distribution<float> normal(0, E4m3ToFloat(0x7e) / 4);
    for (uint8_t& code : codes) {
      const auto above = std::ranges::lower_bound(magnitudes, std::abs(normal(random_)));
      code = (fp8 ? above - magnitudes.begin() : random_() % 0x80) | (random_() & 0x80);
    }
    std::vector<float> scales(blocks.ScaleRows(rows) * blocks.ScaleCols(cols));
    std::uniform_real_distribution<float> uniform(1e-4f, 3e-4f);
    for (float& scale : scales) scale = fp8 ? uniform(random_) : E8m0ToFloat(119 + random_() % 3);

    const int64_t size = backend_->packer().QuantizedSize(rows, cols, blocks);
    const Weight weight{
        Allocate(groups * size, kBf16), kBf16, groups, rows, cols, size, true, blocks};
    for (int group = 0; group < groups; ++group) {
      backend_->packer().WriteCodes(weight, group, 0, rows, codes.data());
      backend_->packer().WriteScales(weight, group, scales.data());
    }
    return weight;
  }

  // The first rows of the KV blocks of a cache, in random order.
  std::vector<int32_t> BlockTable(int rows) {
    std::vector<int32_t> block_table(rows / kBlockSize);
    for (size_t i = 0; i < block_table.size(); ++i) block_table[i] = i * kBlockSize;
    std::shuffle(block_table.begin(), block_table.end(), random_);
    return block_table;
  }

  // Of one iteration.
  void Report(double bytes, double flops) {
    constexpr auto kRate = benchmark::Counter::kIsIterationInvariantRate;
    if (bytes > 0) state_.counters["bytes"] = {bytes, kRate};
    if (flops > 0) state_.counters["flops"] = {flops, kRate};
  }

 private:
  void* Allocate(int64_t count, DType dtype) {
    return buffers_.emplace_back(backend_->device().Allocate(count * SizeOf(dtype)).value()).get();
  }

  benchmark::State& state_;
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::mt19937 random_;
};

inline int CopiesBeyondCache(int64_t bytes) { return static_cast<int>(kBeyondCache / bytes) + 1; }

using Benchmark = benchmark::internal::Benchmark;

inline void Timed(Benchmark* bench) { bench->UseRealTime()->Unit(benchmark::kMicrosecond); }

}  // namespace lockstep
