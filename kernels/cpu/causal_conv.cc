// The depthwise causal convolution. A task takes a block of channels through every sequence in the
// batch's order, so it needs no waves.
//
// Order: one chain of fused multiply-adds an output, from +0 and the oldest input first.
// Rounding: the sum and its SiLU are rounded to the output's type.
// May vary: the vector width, the blocks, and which thread takes one.

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

constexpr int kBlockChannels = 256;
// A block's part of a row is too short for the hardware to foresee the next one.
constexpr int kRowsAhead = 4;

class ChannelBlock {
 public:
  ChannelBlock(const CausalConvArgs& args, int first)
      : args_(args), first_(first), channels_(std::min(kBlockChannels, args.x.cols - first)) {
    for (int tap = 0; tap < args.taps; ++tap) {
      for (int i = 0; i < channels_; ++i) {
        weights_[tap][i] = args.weight[int64_t{first + i} * args.taps + tap];
      }
      window_[tap] = inputs_[tap];
    }
  }

  void Run(const RecurrentSequence& sequence) {
    const int past = args_.taps - 1;
    for (int tap = 0; tap < past; ++tap) {
      if (sequence.start == kNoRow) {
        std::fill_n(window_[tap], channels_, 0.0f);
      } else {
        Convert(State(sequence.start, tap), Row(window_[tap]), channels_);
      }
    }
    const int32_t* stores = args_.batch.stores;
    for (int i = 0; i < sequence.tokens; ++i) {
      const int token = sequence.first_token + i;
      Step(token);
      std::rotate(window_, window_ + 1, window_ + args_.taps);
      if (stores == nullptr || stores[token] == kNoRow) continue;
      for (int tap = 0; tap < past; ++tap) {
        Convert(Row(window_[tap]), State(stores[token], tap), channels_);
      }
    }
  }

 private:
  Row State(int row, int tap) const { return {args_.states, row, tap * args_.x.cols + first_}; }

  void Step(int token) {
    const int taps = args_.taps;
    const DType dtype = args_.out.dtype;
    const int ahead = std::min(token + kRowsAhead, args_.x.rows - 1);
    Prefetch(args_.x.Address(ahead, first_), channels_ * SizeOf(dtype));
    Prefetch(args_.out.Address(ahead, first_), channels_ * SizeOf(dtype));
    Convert(Row(args_.x, token, first_), Row(window_[taps - 1]), channels_);
    const Row out(args_.out, token, first_);
    ForEachVector(channels_, [&](int i, int n) {
      Vec sum = Splat(0);
      for (int tap = 0; tap < taps; ++tap) {
        sum = MulAdd(Load(weights_[tap] + i), Load(window_[tap] + i), sum);
      }
      out.Set(i, n, Silu(RoundTo(dtype, sum)));
    });
  }

  const CausalConvArgs& args_;
  const int first_;
  const int channels_;
  float* window_[kMaxConvTaps] = {};  // the rows of inputs_, the oldest first
  alignas(kCacheLine) float weights_[kMaxConvTaps][kBlockChannels] = {};
  alignas(kCacheLine) float inputs_[kMaxConvTaps][kBlockChannels] = {};
};

}  // namespace

void CausalConv(Context& context, const CausalConvArgs& args) {
  if (args.batch.num_sequences == 0) return;
  const std::span sequences(args.batch.sequences, args.batch.num_sequences);
  const Loop loop = LoopOver(CeilDiv(args.x.cols, kBlockChannels),
                             int64_t{args.x.rows + args.taps} * 2 * kBlockChannels);
  context.pool.Run(loop, [&](int begin, int end, int) {
    for (int index = begin; index < end; ++index) {
      ChannelBlock block(args, index * kBlockChannels);
      for (const RecurrentSequence& sequence : sequences) block.Run(sequence);
    }
  });
}

LS_END_TARGET
