// Sets up one run of an op on a backend, in a way that exposes stray reads and writes.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#include "kernels/backend.h"

namespace lockstep::check {

// Test data as a pure function of (row, column), so that any rows of it can be run alone.
using Values = std::function<float(int row, int col)>;

uint64_t Hash(uint64_t seed, int row, int col);

enum class Flavor : uint8_t {
  kSmooth,   // roughly normal, with all 24 bits in use
  kTied,     // a few values, both zeros among them
  kExtreme,  // smooth, with infinities, NaNs, subnormals and huge values in every third row
};

Values Noise(uint64_t seed, float scale = 1, Flavor flavor = Flavor::kSmooth);

struct RowRange {
  int first = 0;
  int count = 0;
};

// An op's results: each is row-major, and integers stand as floats.
using Outputs = std::vector<std::vector<float>>;

// Rows are padded and buffers end in a guard, all of it NaN. Finish fails if any was written.
class Rig {
 public:
  explicit Rig(Backend& backend) : backend_(backend) {}

  // Gives `body` a new rig, and finishes it. An allocation that fails, as all do after a device
  // fault, ends `body` there and is the error.
  static absl::StatusOr<Outputs> Run(Backend& backend, const std::function<void(Rig&)>& body);

  Backend& backend() { return backend_; }
  Ops& ops() { return backend_.ops(); }

  // Holds B(values) of those rows.
  Matrix Input(RowRange rows, int cols, DType dtype, const Values& values);
  Matrix Output(int rows, int cols, DType dtype);
  // Group g holds rows g * rows and on of `values`. A packed weight is written in uneven pieces.
  Weight MakeWeight(Weight shape, const Values& values);

  template <typename T>
  T* Array(const std::vector<T>& host) {
    return static_cast<T*>(Place(host.data(), host.size() * sizeof(T)));
  }
  // `make(i)` for each i in `range`.
  template <typename Make>
  auto* Array(RowRange range, const Make& make) {
    std::vector<decltype(make(0))> host;
    host.reserve(range.count);
    for (int i = 0; i < range.count; ++i) host.push_back(make(range.first + i));
    return Array(host);
  }
  template <typename T>
  T* OutputArray(int count) {
    return static_cast<T*>(Place(nullptr, count * sizeof(T)));
  }

  // These append to the outputs. `matrix` is a whole Input or Output.
  void Collect(const Matrix& matrix);
  void Collect(const float* array, int count);
  void Collect(const int32_t* array, int count);
  void Collect(const uint32_t* words, int count);  // in halves, which floats hold exactly

  absl::StatusOr<Outputs> Finish();

 private:
  struct Placed {
    Buffer buffer;
    size_t bytes;
  };

  void* Place(const void* host, size_t bytes);
  template <typename T>
  std::vector<T> Fetch(const void* device, size_t count);

  Backend& backend_;
  std::vector<Placed> placed_;
  Outputs outputs_;
  absl::Status status_;
};

}  // namespace lockstep::check
