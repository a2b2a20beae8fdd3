// The launches behind WeightCopier. Every array is the device's.
#pragma once

#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/weight_copier.h"

namespace lockstep::cuda {

// It writes `rows` rows of `width` items.
struct CopyJob {
  static constexpr int kBlockItems = 4096;  // for one thread block

  enum class Item : uint8_t {
    kValueChunk,       // 16 bytes of a row's served values
    kCodeChunk,        // 16 bytes of its codes, in the order of quantized_layout.h
    kScale,            // one of its scales, in that file's type
    kTransposedValue,  // a served value of the row that the item's column names
    kFloat,            // a served value as a float, where the units are elements
    kFloatPlusOne,
    kRawChunk,  // 16 aligned bytes of `from.data`
    kRawByte,
  };

  Item item = Item::kValueChunk;
  int first_block = 0;  // It ascends from 0 through the jobs of a launch.
  StoredMatrix from;
  StridedUnits units;
  void* to = nullptr;
  int rows = 0;
  int width = 0;
  // For scales: row i is that of the unit `first_unit + i * unit_step`.
  int first_unit = 0;
  int unit_step = 1;

  LS_HOST_DEVICE int64_t items() const { return int64_t{rows} * width; }
  int blocks() const { return static_cast<int>((items() + kBlockItems - 1) / kBlockItems); }
};

struct CopyWeightsParams {
  const CopyJob* jobs;
  int count;
};

// No job may have 2^32 items.
void CopyWeights(Stream& stream, const CopyWeightsParams& params, int blocks);

struct HashJob {
  StoredMatrix matrix;
  xxh3::State* state = nullptr;
};

struct HashWeightsParams {
  const xxh3::Keys* keys;
  const HashJob* jobs;
};

// One thread block takes each job, in their order.
void HashWeights(Stream& stream, const HashWeightsParams& params, int count);

}  // namespace lockstep::cuda
