// The recurrent ops, one sequence and one token at a time.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {
namespace {

// Calls step(token, state) for every token, with its sequence's state of `width` values.
template <typename Step>
void Recur(const RecurrentBatch& batch, const Matrix& states, int width, const Step& step) {
  for (const RecurrentSequence& sequence : std::span(batch.sequences, batch.num_sequences)) {
    std::vector<float> state = sequence.start != kNoRow ? reference::RowOf(states, sequence.start)
                                                        : std::vector<float>(width);
    for (int i = 0; i < sequence.tokens; ++i) {
      const int token = sequence.first_token + i;
      step(token, std::span(state));
      if (batch.stores == nullptr || batch.stores[token] == kNoRow) continue;
      for (int col = 0; col < width; ++col) states.Set(batch.stores[token], col, state[col]);
    }
  }
}

std::vector<float> L2Normalized(std::vector<float> x) {
  const float squares = reference::WarpSum(static_cast<int>(x.size()),
                                           [&](int i, float sum) { return fmaf(x[i], x[i], sum); });
  const float inverse = 1.0f / sqrtf(squares + kL2NormEpsilon);
  for (float& value : x) value *= inverse;
  return x;
}

// One token's step for one value head. Each column of the state goes its own way.
void DeltaStep(const DeltaRuleArgs& args, int token, int head, std::span<float> state) {
  const int key_dim = args.key_dim, value_dim = args.value_dim();
  const int key_col = head / (args.value_heads() / args.key_heads()) * key_dim;
  const std::vector<float> k = L2Normalized(reference::RowOf(args.k.Cols(key_col, key_dim), token));
  std::vector<float> q = L2Normalized(reference::RowOf(args.q.Cols(key_col, key_dim), token));
  for (float& value : q) value /= sqrtf(static_cast<float>(key_dim));
  const float beta = RoundTo(args.b.dtype, Sigmoid(args.b.Get(token, head)));
  const float decay = DeltaDecay(args.a.Get(token, head), args.a_log[head], args.dt_bias[head]);

  for (int col = 0; col < value_dim; ++col) {
    const auto s = [&](int i) -> float& { return state[i * value_dim + col]; };
    const auto read = [&](const std::vector<float>& by) {
      return reference::WarpSum(key_dim, [&](int i, float sum) { return fmaf(s(i), by[i], sum); });
    };
    for (int i = 0; i < key_dim; ++i) s(i) *= decay;
    const float error = (args.v.Get(token, head * value_dim + col) - read(k)) * beta;
    for (int i = 0; i < key_dim; ++i) s(i) = fmaf(k[i], error, s(i));
    args.out.Set(token, head * value_dim + col, read(q));
  }
}

}  // namespace

void ReferenceOps::CausalConv(const CausalConvArgs& args) {
  const int channels = args.x.cols, past = args.taps - 1;
  Recur(args.batch, args.states, past * channels, [&](int token, std::span<float> state) {
    std::vector<float> window(state.begin(), state.end());
    for (int col = 0; col < channels; ++col) window.push_back(args.x.Get(token, col));
    for (int col = 0; col < channels; ++col) {
      float sum = 0;
      for (int tap = 0; tap < args.taps; ++tap) {
        sum = fmaf(args.weight[col * args.taps + tap], window[tap * channels + col], sum);
      }
      args.out.Set(token, col, Silu(RoundTo(args.out.dtype, sum)));
    }
    std::copy(window.begin() + channels, window.end(), state.begin());
  });
}

void ReferenceOps::DeltaRule(const DeltaRuleArgs& args) {
  const int size = args.key_dim * args.value_dim();
  Recur(args.batch, args.states, args.value_heads() * size, [&](int token, std::span<float> state) {
    for (int head = 0; head < args.value_heads(); ++head) {
      DeltaStep(args, token, head, state.subspan(head * size, size));
    }
  });
}

}  // namespace lockstep
