// The host side of each kernel file: it chooses a launch from shapes alone, and queues it. None
// allocates, waits or reads device memory. kernels/ops.h says what they compute.
#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/gemm_tile.h"
#include "kernels/ops.h"
#include "kernels/uniform_noise.h"

namespace lockstep::cuda {

// Widths and head sizes are whole k16 steps of the tensor core.
inline constexpr int kWidthMultiple = 16;
inline constexpr int kMaxHeadDim = 256;
// Wider heads than this have kernels of their own, so that they cost the others nothing.
inline constexpr int kUsualHeadDim = 128;
// Of SparseAttention and Select.
inline constexpr int kMaxKeyDim = 576;
inline constexpr int kMaxValueDim = 512;
inline constexpr int kMaxIndexDim = 128;
// Of DeltaRule's keys.
inline constexpr int kMaxStateDim = 128;

// Up to this many rows, the last block of a kernel to finish does what would be the next kernel.
// With more, that block would take longer than a launch.
inline constexpr int kMaxFusedRows = 512;

// The workspace's data always has this much room, which one block of AttentionBf16 needs.
inline constexpr size_t kFewestWorkspaceBytes = 64 << 10;

// An attention span that runs beside others leaves a softmax state and numerators for each head in
// a slot of the workspace.
inline constexpr int kSoftmaxFloats = 2;
inline int SpanSlots(const Workspace& workspace, int heads, int value_dim) {
  return static_cast<int>(workspace.bytes / sizeof(float) / (kSoftmaxFloats + value_dim) / heads);
}

// Whether one of the sequences may have a single row, given their sum and a bound on the longest.
inline bool MayHaveDecodes(int rows, int sequences, int longest) {
  return rows <= int64_t{sequences - 1} * longest + 1;
}

// The blocks of a BlockMatMul. Any other GEMM has one.
struct Diagonal {
  int groups = 1;
  int x_step = 0;
  int out_step = 0;
};

// MatMul, or GatedMatMul when `up` has data.
struct Gemm {
  Matrix x;
  Weight weight;
  Weight up;
  const float* bias = nullptr;
  const float* up_bias = nullptr;
  RowGroups groups;
  Matrix out;
  float limit = kInfinity;
  SwiGluForm form = SwiGluForm::kSilu;
  Diagonal diagonal;

  LS_HOST_DEVICE bool gated() const { return up.data != nullptr; }
};

#define LS_DECLARE(Name) void Name(Stream& stream, const Name##Args& args);
LS_FOR_EACH_OP(LS_DECLARE)
#undef LS_DECLARE

// The tile is one of TilesFor the weight's encoding.
void GemmBf16(Stream& stream, const Gemm& gemm, GemmTile tile);
void GemmQuantized(Stream& stream, const Gemm& gemm, GemmTile tile);
// With the tile that NeedsWgmma, which those two do not take. Requires KernelsHaveWgmma.
void GemmWgmma(Stream& stream, const Gemm& gemm);
// Whether the kernels were compiled for this GPU as sm_90a.
bool KernelsHaveWgmma(Gpu& gpu);
void GemmF32(Stream& stream, const Gemm& gemm);
// A dense GemmBf16 and PrepareQkv, in one launch if there are few rows.
void GemmQkv(Stream& stream, const Gemm& gemm, GemmTile tile, const PrepareQkvArgs& prepare);
// Brings rows of codes, in place, from a checkpoint's order into that of quantized_layout.h.
void ArrangeCodes(Stream& stream, Encoding encoding, void* codes, int rows, int row_bytes);
// If this holds, the next leaves the sequences that have one query to one of the two after it.
LS_HOST_DEVICE bool HasDecodeKernel(const AttentionArgs& args) {
  return args.batch.plan != nullptr || args.window > 0;
}
void AttentionBf16(Stream& stream, const AttentionArgs& args);
void DecodeAttentionBf16(Stream& stream, const AttentionArgs& args);
void WindowDecodeAttentionBf16(Stream& stream, const AttentionArgs& args);
void AttentionF32(Stream& stream, const AttentionArgs& args);
void SparseAttentionBf16(Stream& stream, const SparseAttentionArgs& args);
void SparseAttentionF32(Stream& stream, const SparseAttentionArgs& args);

// elementwise.cu
// In each run of the noise, a value is scaled by `taper` once more than the one before it.
void Fill(Stream& stream, const Matrix& out, const UniformNoise& noise, float taper = 1);
// Sets `*differ` to 1 if two matrices of one shape differ in any bit, with all NaNs equal.
void Compare(Stream& stream, const Matrix& one, const Matrix& other, uint32_t* differ);
// Whether the kernels, as they were compiled for this GPU, may overlap one another.
bool KernelsCanOverlap(Gpu& gpu);

}  // namespace lockstep::cuda
