// Brings many stored matrices into the weights' own layout. Each thread block finds its job by
// bisection, and writes up to 64 KiB of it.
//
// Order: nothing is summed.
// Rounding: as StoredMatrix says.
// Free to vary: everything else.

#include "kernels/cuda/arranged_codes.cuh"
#include "kernels/cuda/stored_matrix.cuh"
#include "kernels/cuda/weight_kernels.h"

namespace lockstep::cuda {
namespace {

using Item = CopyJob::Item;

constexpr int kCopyThreads = 256;

// The items of this thread block.
struct Share {
  uint32_t first;
  int count;
};

// Stores item_at(row, col) for each item of the share, with kBatch of them in flight.
template <typename T, int kBatch, typename ItemAt>
__device__ __forceinline__ void Fill(const CopyJob& job, Share share, ItemAt item_at) {
  const auto width = static_cast<uint32_t>(job.width);
#pragma unroll 1
  for (int start = Thread(); start < share.count; start += kBatch * kCopyThreads) {
    T batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t item = share.first + min(start + i * kCopyThreads, share.count - 1);
      batch[i] = item_at(static_cast<int>(item / width), static_cast<int>(item % width));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int item = start + i * kCopyThreads;
      if (item < share.count) static_cast<T*>(job.to)[share.first + item] = batch[i];
    }
  }
}

template <Reading kReading>
__device__ __forceinline__ Chunk ValueChunk(const CopyJob& job, int row, int chunk) {
  return ServedChunk<kReading>(
      job.from, job.units[row] * job.from.cols + chunk * ValuesInChunk(job.from.served));
}

// Here neighbouring lanes take neighbouring rows, since those lie side by side in the source. Two
// lanes write each sector of 32 bytes.
__device__ __forceinline__ void CopyFromTransposed(const CopyJob& job, Share share) {
  const auto rows = static_cast<uint32_t>(job.rows);
#pragma unroll 1
  for (int i = Thread(); i < share.count; i += kCopyThreads) {
    const uint32_t item = share.first + i;
    const int row = static_cast<int>(item / 2 % rows);
    const int chunk = static_cast<int>(item / 2 / rows * 2 + item % 2);
    static_cast<Chunk*>(job.to)[int64_t{row} * job.width + chunk] =
        ValueChunk<Reading::kAny>(job, row, chunk);
  }
}

__device__ __forceinline__ void CopyValues(const CopyJob& job, Share share) {
  if (job.from.transposed) return CopyFromTransposed(job, share);
  switch (ReadingOf(job.from)) {
    case Reading::kAsServed:
      return Fill<Chunk, 4>(job, share, [&](int row, int chunk) {
        return ValueChunk<Reading::kAsServed>(job, row, chunk);
      });
    case Reading::kF32AsBf16:
      return Fill<Chunk, 2>(job, share, [&](int row, int chunk) {
        return ValueChunk<Reading::kF32AsBf16>(job, row, chunk);
      });
    case Reading::kAny:
      return Fill<Chunk, 1>(job, share, [&](int row, int chunk) {
        return ValueChunk<Reading::kAny>(job, row, chunk);
      });
  }
}

__device__ __forceinline__ void CopyCodes(const CopyJob& job, Share share) {
  Fill<Chunk, 1>(job, share, [&](int row, int chunk) {
    const std::byte* codes = CodesOfRow(job.from, job.units[row]) + chunk * sizeof(Chunk);
    Chunk plain;
    if (IsAligned(codes, sizeof(Chunk))) {
      plain = *reinterpret_cast<const Chunk*>(codes);
    } else {
      Gather<uint32_t>(codes, 1, plain.words);
    }
    return job.from.blocks.encoding == Encoding::kE4m3 ? ArrangedCodes<8>(plain)
                                                       : ArrangedCodes<4>(plain);
  });
}

__device__ __forceinline__ void CopyScales(const CopyJob& job, Share share) {
  const auto scale = [&](int row, int block) {
    const int64_t from = job.units[job.first_unit + row * job.unit_step];
    return LoadScale(job.from, static_cast<int>(from), block);
  };
  if (job.from.blocks.encoding == Encoding::kE4m3) return Fill<float, 1>(job, share, scale);
  Fill<uint8_t, 1>(job, share, [&](int row, int block) {
    const bool pads = block * kMxBlock >= job.from.cols;
    return static_cast<uint8_t>(pads ? 0 : BitsOf(scale(row, block)) >> 23);
  });
}

__device__ __forceinline__ void CopyTransposing(const CopyJob& job, Share share) {
  const auto value = [&](int row, int col) {
    return ServedValue(job.from, job.units[col] * job.from.cols + row);
  };
  if (job.from.served == DType::kF32) return Fill<float, 1>(job, share, value);
  Fill<Bf16, 1>(job, share, [&](int row, int col) { return ToBf16(value(row, col)); });
}

template <typename T>
__device__ __forceinline__ void CopyRaw(const CopyJob& job, Share share) {
  Fill<T, 4>(job, share,
             [&](int, int index) { return reinterpret_cast<const T*>(job.from.data)[index]; });
}

__global__ void __launch_bounds__(kCopyThreads) CopyWeightsKernel(CopyWeightsParams params) {
  AwaitEarlierKernels();
  const int block = static_cast<int>(blockIdx.x);
  int low = 0;
  for (int high = params.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (params.jobs[middle].first_block <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const CopyJob job = params.jobs[low];
  const uint32_t first = static_cast<uint32_t>(block - job.first_block) * CopyJob::kBlockItems;
  const int64_t left = job.items() - first;
  const Share share{first,
                    left < CopyJob::kBlockItems ? static_cast<int>(left) : CopyJob::kBlockItems};
  switch (job.item) {
    case Item::kValueChunk:
      return CopyValues(job, share);
    case Item::kCodeChunk:
      return CopyCodes(job, share);
    case Item::kScale:
      return CopyScales(job, share);
    case Item::kTransposedValue:
      return CopyTransposing(job, share);
    case Item::kFloat:
    case Item::kFloatPlusOne:
      return Fill<float, 1>(job, share, [&](int, int index) {
        const float value = ServedValue(job.from, job.units[index]);
        return job.item == Item::kFloatPlusOne ? 1.0f + value : value;
      });
    case Item::kRawChunk:
      return CopyRaw<Chunk>(job, share);
    case Item::kRawByte:
      return CopyRaw<uint8_t>(job, share);
  }
}

}  // namespace

void CopyWeights(Stream& stream, const CopyWeightsParams& params, int blocks) {
  stream.Launch("CopyWeights", CopyWeightsKernel,
                LaunchShape{.blocks = blocks, .threads = kCopyThreads}, params);
}

}  // namespace lockstep::cuda
