// Hyper-connections. Channels lie across the lanes, and the few coefficients are scalar.
//
// Order: the squares of a token's streams are a warp sum. Every other sum runs upward from +0.
// Rounding: as kernels/hyper_connection_ops.h states.
// May vary: the vector width, and which thread takes a token, or some of its channels.

#include <algorithm>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

constexpr int kTaskCols = 1024;

// Sinkhorn's iteration, on a matrix that is given by rows.
class Balancer {
 public:
  Balancer(float* matrix, int size) : matrix_(matrix), size_(size) {}

  void Run(int rounds, float epsilon) const {
    for (int i = 0; i < size_; ++i) Exponentiate(matrix_ + i * size_);
    DivideLines(size_, 1, 0.0f);
    for (int i = 0; i < size_ * size_; ++i) matrix_[i] += epsilon;
    DivideLines(1, size_, epsilon);
    for (int round = 1; round < rounds; ++round) {
      DivideLines(size_, 1, epsilon);
      DivideLines(1, size_, epsilon);
    }
  }

 private:
  // A NaN spreads over its row through the sum, whatever the maximum is.
  void Exponentiate(float* row) const {
    const float max = *std::max_element(row, row + size_);
    for (int j = 0; j < size_; ++j) row[j] = lockstep::Exp(row[j] - max);
  }

  // Lines are rows or columns. They start `apart` apart, and have their elements `step` apart.
  void DivideLines(int apart, int step, float epsilon) const {
    for (float* line = matrix_; line < matrix_ + size_ * apart; line += apart) {
      float divisor = 0;
      for (int i = 0; i < size_; ++i) divisor += line[i * step];
      divisor += epsilon;
      for (int i = 0; i < size_; ++i) line[i * step] /= divisor;
    }
  }

  float* matrix_;
  int size_;
};

void MakeCoefficients(const ReadStreamsArgs& args, Row x, float* values) {
  const HyperConnectionRule& rule = args.rule;
  const int streams = rule.streams;
  const float inverse =
      InverseRms(args.x.cols, args.norm_epsilon, [=](int i, int n) { return x.Get(i, n); });
  const auto logit = [&](int part, int i) {
    return fmaf(values[i] * inverse, args.scale[part], args.base[i]);
  };
  for (int i = 0; i < streams; ++i) values[i] = lockstep::Sigmoid(logit(0, i)) + rule.epsilon;
  if (args.coefficients.cols == streams) return;
  for (int i = streams; i < 2 * streams; ++i) values[i] = 2.0f * lockstep::Sigmoid(logit(1, i));
  for (int i = 2 * streams; i < rule.coefficients(); ++i) values[i] = logit(2, i);
  Balancer(values + 2 * streams, streams).Run(rule.sinkhorn_rounds, rule.epsilon);
}

void MixChannels(const WriteStreamsArgs& args, int token, int first_col) {
  const DType dtype = args.x.dtype;
  const int width = args.delta.cols;
  const int streams = args.x.cols / width;
  // The write gates, and then the matrix.
  float factors[(1 + kMaxStreams) * kMaxStreams];
  for (int i = 0; i < (1 + streams) * streams; ++i) {
    factors[i] = lockstep::RoundTo(dtype, args.coefficients.Get(token, streams + i));
  }
  const Row x(args.x, token, first_col);
  const Row deltas(args.delta, token, first_col);
  ForEachVector(std::min(kTaskCols, width - first_col), [&](int i, int n) {
    Vec old[kMaxStreams];
    for (int from = 0; from < streams; ++from) old[from] = x.Get(from * width + i, n);
    const Vec delta = deltas.Get(i, n);
    for (int to = 0; to < streams; ++to) {
      Vec mixed = Splat(0);
      for (int from = 0; from < streams; ++from) {
        mixed = MulAdd(Splat(factors[(1 + from) * streams + to]), old[from], mixed);
      }
      x.Set(to * width + i, n, RoundTo(dtype, Splat(factors[to]) * delta) + RoundTo(dtype, mixed));
    }
  });
}

}  // namespace

void ReadStreams(Context& context, const ReadStreamsArgs& args) {
  const int width = args.out.cols;
  const int streams = args.rule.streams;
  context.pool.Run(LoopOver(args.x.rows, args.x.cols), [&](int begin, int end, int) {
    for (int token = begin; token < end; ++token) {
      const Row x(args.x, token);
      const Row out(args.out, token);
      auto* const gates = static_cast<float*>(args.coefficients.Address(token));
      MakeCoefficients(args, x, gates);
      ForEachVector(width, [=](int i, int n) {
        Vec sum = Splat(0);
        for (int s = 0; s < streams; ++s) {
          sum = MulAdd(Splat(gates[s]), x.Get(s * width + i, n), sum);
        }
        out.Set(i, n, sum);
      });
    }
  });
}

void WriteStreams(Context& context, const WriteStreamsArgs& args) {
  if (args.x.rows == 0) return;
  const int parts = CeilDiv(args.delta.cols, kTaskCols);
  const Loop loop = LoopOver(args.x.rows * parts, 2 * args.x.cols / parts);
  context.pool.Run(loop, [&](int begin, int end, int) {
    for (int task = begin; task < end; ++task) {
      MixChannels(args, task / parts, task % parts * kTaskCols);
    }
  });
}

LS_END_TARGET
