#include "kernels/cuda/gemm_trial.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>

#include "base/status.h"
#include "kernels/cuda/gemm_tiles.h"
#include "kernels/cuda/gemms.h"

namespace lockstep::cuda {
namespace {

using Kind = GemmShape::Kind;

// The calls that are timed together move this many times the size of L2, if there are the layers.
constexpr int kCacheSizes = 4;
constexpr int64_t kFewestRuns = 2;

// That one call reads and writes.
int64_t BytesMoved(const Gemm& gemm) {
  const Weight& weight = gemm.weight;
  const int64_t matrices = gemm.groups.offsets != nullptr ? std::min(weight.groups, gemm.out.rows)
                                                          : gemm.diagonal.groups;
  const int row_bytes = weight.quantization.enabled() ? weight.quantization.CodeBytes(weight.cols)
                                                      : weight.cols * SizeOf(weight.dtype);
  return matrices * (gemm.gated() ? 2 : 1) * weight.rows * row_bytes +
         int64_t{gemm.out.rows} * (gemm.x.cols + gemm.out.cols) * SizeOf(DType::kBf16);
}

}  // namespace

GemmTrial::GemmTrial(Stream& stream, TrialMemory& memory, const GemmShape& shape,
                     const ModelGemms& gemms)
    : stream_(stream),
      memory_(memory),
      shape_(shape),
      gemms_(gemms),
      blocks_(shape.kind == Kind::kBlockDiagonal ? gemms.layers[0].weight.groups : 1) {
  const int rows = gemms.max_tokens * gemms.rows_per_token;
  x_ = memory.Rows(rows, blocks_ * shape.inputs);
  expected_ = memory.Rows(rows, blocks_ * shape.outputs, DType::kF32);
  actual_ = memory.Rows(rows, blocks_ * shape.outputs, DType::kF32);
  if (shape.kind == Kind::kExperts) {
    offsets_ = memory.Array<int32_t>(gemms.layers[0].weight.groups + 1);
    sources_ = memory.Array<int32_t>(rows);
  }
  if (gemms.head_dim > 0) {
    zeros_ = memory.Upload(std::vector<int32_t>(kMaxFusedRows));
    floats_ = memory.Upload(std::vector<float>(gemms.head_dim, 1));
  }
  if (LibraryMayRun(shape, gemms)) cancelling_ = memory.Rows(shape.outputs, shape.inputs);
}

void GemmTrial::SetTokens(Device& device, int tokens) {
  const int rows = tokens * gemms_.rows_per_token;
  if (rows > filled_rows_) {
    const Matrix fresh = memory_.Noise(x_.Rows(filled_rows_, rows - filled_rows_));
    if (cancelling_.rows > 0) Mirror(fresh, 1);
    filled_rows_ = rows;
  }
  Gemm gemm{.x = x_.Rows(0, rows),
            .out = Matrix::Dense(actual_.data, DType::kBf16, rows, actual_.cols)};
  if (shape_.kind == Kind::kBlockDiagonal) {
    gemm.diagonal = {blocks_, shape_.inputs, shape_.outputs};
  }
  if (shape_.kind == Kind::kExperts) {
    // Every expert is as likely as any other. Only the gated GEMM gathers its rows.
    const int experts = gemms_.layers[0].weight.groups;
    std::mt19937 random(tokens);
    std::vector<int32_t> offsets(experts + 1), sources(rows);
    for (int32_t& source : sources) {
      ++offsets[1 + random() % experts];
      source = static_cast<int32_t>(random() % tokens);
    }
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
    device.Upload(offsets_, offsets.data(), offsets.size() * sizeof(int32_t));
    device.Upload(sources_, sources.data(), sources.size() * sizeof(int32_t));
    gemm.groups = {offsets_, shape_.gated ? sources_ : nullptr};
  }

  runs_.clear();
  const int64_t wanted = kCacheSizes * stream_.gpu().Info().l2_bytes;
  const int64_t layers = std::ssize(gemms_.layers);
  for (int64_t run = 0, moved = 0; run < kFewestRuns || (run < layers && moved < wanted); ++run) {
    gemm.weight = gemms_.layers[run % layers].weight;
    gemm.up = gemms_.layers[run % layers].up;
    moved += BytesMoved(runs_.emplace_back(gemm));
  }
}

double GemmTrial::Seconds(GemmTile tile) {
  return Time([&](const Gemm& run) {
    fuses() ? QkvByTile(stream_, run, tile, Preparing(run.out)) : GemmByTile(stream_, run, tile);
    return true;
  });
}

double GemmTrial::Seconds(const LibraryKernel& library) {
  return Time([&](const Gemm& run) {
    const bool ran = GemmByLibrary(stream_, run, library);
    if (ran && fuses()) PrepareQkv(stream_, Preparing(run.out));
    return ran;
  });
}

// The room for the expected result serves as the KV cache.
PrepareQkvArgs GemmTrial::Preparing(const Matrix& qkv) const {
  const int kv_cols = gemms_.kv_heads * gemms_.head_dim;
  const Matrix cache = Matrix::Dense(expected_.data, DType::kBf16, 1, kv_cols);
  return {.q = qkv.Cols(0, qkv.cols - 2 * kv_cols),
          .k = qkv.Cols(qkv.cols - 2 * kv_cols, kv_cols),
          .v = qkv.Cols(qkv.cols - kv_cols, kv_cols),
          .head_dim = gemms_.head_dim,
          .q_norm = floats_,
          .k_norm = floats_,
          .rotary_dim = gemms_.head_dim,
          .positions = zeros_,
          .table = floats_,
          .k_cache = cache,
          .v_cache = cache,
          .cache_rows = zeros_};
}

double GemmTrial::Time(const Kernel& kernel) {
  bool ran = true;
  const double seconds = stream_.gpu().Benchmark([&] {
    for (const Gemm& run : runs_) ran = ran && kernel(run);
  });
  return ran ? seconds / static_cast<double>(runs_.size())
             : std::numeric_limits<double>::infinity();
}

absl::StatusOr<bool> GemmTrial::GivesOurBits(GemmTile tile) {
  const auto kernel = [&](const Gemm& run) {
    GemmByTile(stream_, run, tile);
    return true;
  };
  LS_ASSIGN_OR_RETURN(const bool same, Agrees(kernel, gemm(), DType::kF32));
  if (!same || !fuses()) return same;
  const auto fused = [&](GemmTile each, void* room) {
    Gemm run = gemm();
    run.out.data = room;
    QkvByTile(stream_, run, each, Preparing(memory_.Noise(run.out)));
    return run.out;
  };
  // An fp32 result has room for two of bf16.
  const Matrix first = fused(DefaultTile(stream_, gemm(), fuses()), actual_.data);
  return memory_.Equal(first, fused(tile, first.Address(first.rows)));
}

absl::StatusOr<bool> GemmTrial::GivesOurBits(const LibraryKernel& library) {
  const auto kernel = [&](const Gemm& run) { return GemmByLibrary(stream_, run, library); };
  if (!std::exchange(cancelling_filled_, true)) Mirror(memory_.Noise(cancelling_), -1);
  Gemm cancelling = gemm();
  cancelling.weight.data = cancelling_.data;
  LS_ASSIGN_OR_RETURN(const bool keeps_order, Agrees(kernel, cancelling, DType::kBf16));
  if (!keeps_order) return false;
  return Agrees(kernel, gemm(), DType::kBf16);
}

absl::StatusOr<bool> GemmTrial::Agrees(const Kernel& kernel, Gemm gemm, DType out) {
  // Noise, so that an output that is not written differs.
  const auto result_in = [&](const Matrix& room) {
    return memory_.Noise(Matrix::Dense(room.data, out, gemm.out.rows, room.cols));
  };
  const Matrix expected = gemm.out = result_in(expected_);
  GemmByTile(stream_, gemm, DefaultTile(stream_, gemm, fuses()));
  gemm.out = result_in(actual_);
  if (!kernel(gemm)) return false;
  return memory_.Equal(expected, gemm.out);
}

void GemmTrial::Mirror(const Matrix& matrix, float factor) {
  const Matrix second = matrix.Cols(matrix.cols / 2, matrix.cols / 2);
  CopyRows(stream_, {.count = matrix.rows, .from = matrix.Cols(0, second.cols), .to = second});
  if (factor != 1) Scale(stream_, {.x = second, .multiplier = factor});
}

}  // namespace lockstep::cuda
