// One target's kernels. kernels/ops.h and kernels/backend.h say what each does.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/ops.h"

namespace lockstep::cpu::LS_TARGET {

// weights.cc
int64_t PackedSize(int rows, int cols);
void WriteWeight(Context& context, const Weight& weight, int group, int first_row,
                 const Matrix& host);
void Embed(Context& context, const EmbedArgs& args);

// quantized_weights.cc
int64_t QuantizedSize(int rows, int cols, Quantization quantization);
void WriteCodes(Context& context, const Weight& weight, int group, int first_row, int rows,
                const uint8_t* codes);
void WriteScales(Context& context, const Weight& weight, int group, const float* scales);

// rowwise.cc
void CopyRows(Context& context, const CopyRowsArgs& args);
void Scale(Context& context, const ScaleArgs& args);
void Add(Context& context, const AddArgs& args);
void RmsNorm(Context& context, const RmsNormArgs& args);
void LayerNorm(Context& context, const LayerNormArgs& args);
void Rope(Context& context, const RopeArgs& args);
void SwiGlu(Context& context, const SwiGluArgs& args);

// gemm.cc
void MatMul(Context& context, const MatMulArgs& args);
void GatedMatMul(Context& context, const GatedMatMulArgs& args);
void BlockMatMul(Context& context, const BlockMatMulArgs& args);

// attention.cc
void Attention(Context& context, const AttentionArgs& args);

// sparse_attention.cc
void SparseAttention(Context& context, const SparseAttentionArgs& args);

// selection.cc
void Select(Context& context, const SelectArgs& args);

// pooling.cc
void Pool(Context& context, const PoolArgs& args);

// hyper_connections.cc
void ReadStreams(Context& context, const ReadStreamsArgs& args);
void WriteStreams(Context& context, const WriteStreamsArgs& args);

// routing.cc
void RouterLogits(Context& context, const RouterLogitsArgs& args);
void Route(Context& context, const RouteArgs& args);
void Dispatch(const DispatchArgs& args);
void Combine(Context& context, const CombineArgs& args);

// sampling.cc
void Penalize(const PenalizeArgs& args);
void Sample(Context& context, const SampleArgs& args);
void LogProbs(Context& context, const LogProbsArgs& args);

}  // namespace lockstep::cpu::LS_TARGET
