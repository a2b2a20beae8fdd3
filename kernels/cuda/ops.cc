// Presents the kernels as Ops, and defines the ops that only choose among other kernels.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/parts.h"

namespace lockstep::cuda {
namespace {

class CudaOps final : public Ops {
 public:
  explicit CudaOps(Stream& stream) : stream_(stream) {}

#define LS_FORWARD(Name) \
  void Name(const Name##Args& args) override { cuda::Name(stream_, args); }
  LS_FOR_EACH_OP(LS_FORWARD)
#undef LS_FORWARD

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<Ops> MakeOps(Stream& stream) { return std::make_unique<CudaOps>(stream); }

void Embed(Stream& stream, const EmbedArgs& args) {
  CopyRows(stream, {.count = args.out.rows,
                    .from = args.table.Group(0),
                    .from_rows = args.token_ids,
                    .to = args.out});
}

void Attention(Stream& stream, const AttentionArgs& args) {
  if (args.q.rows == 0) return;
  if (args.q.dtype == DType::kF32) return AttentionF32(stream, args);
  const AttentionBatch& batch = args.batch;
  if (!HasDecodeKernel(args) || batch.max_queries > 1) AttentionBf16(stream, args);
  if (batch.plan != nullptr) {
    DecodeAttentionBf16(stream, args);
  } else if (args.window > 0 &&
             MayHaveDecodes(args.q.rows, batch.num_sequences, batch.max_queries)) {
    WindowDecodeAttentionBf16(stream, args);
  }
}

void SparseAttention(Stream& stream, const SparseAttentionArgs& args) {
  if (args.q.rows == 0) return;
  (args.q.dtype == DType::kBf16 ? SparseAttentionBf16 : SparseAttentionF32)(stream, args);
}

}  // namespace lockstep::cuda
