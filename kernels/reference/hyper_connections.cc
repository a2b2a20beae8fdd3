// Hyper-connections. A sum over the streams runs upward from +0.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {
namespace {

// Divides `n` values, `step` apart, by their sum plus `epsilon`.
void Normalize(float* first, int n, int step, float epsilon) {
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += first[i * step];
  for (int i = 0; i < n; ++i) first[i * step] /= sum + epsilon;
}

// Each round normalises the rows and then the columns. In the first, the rows take a softmax.
void Sinkhorn(float* matrix, const HyperConnectionRule& rule) {
  const int n = rule.streams;
  for (float* row = matrix; row < matrix + n * n; row += n) {
    float max = -kInfinity;
    for (int j = 0; j < n; ++j) max = fmaxf(max, row[j]);
    for (int j = 0; j < n; ++j) row[j] = Exp(row[j] - max);
    Normalize(row, n, 1, 0.0f);
    for (int j = 0; j < n; ++j) row[j] += rule.epsilon;
  }
  for (int round = 0; round < rule.sinkhorn_rounds; ++round) {
    for (int i = 0; i < n && round > 0; ++i) Normalize(matrix + i * n, n, 1, rule.epsilon);
    for (int j = 0; j < n; ++j) Normalize(matrix + j, n, n, rule.epsilon);
  }
}

}  // namespace

void ReferenceOps::ReadStreams(const ReadStreamsArgs& args) {
  const int n = args.rule.streams;
  for (int row = 0; row < args.x.rows; ++row) {
    const std::vector<float> x = reference::RowOf(args.x, row);
    const float inverse = reference::InverseRms(x, args.norm_epsilon);
    auto* c = static_cast<float*>(args.coefficients.Address(row));
    for (int i = 0; i < args.coefficients.cols; ++i) {
      const int part = std::min(i / n, 2);
      c[i] = fmaf(c[i] * inverse, args.scale[part], args.base[i]);
      if (part == 0) c[i] = Sigmoid(c[i]) + args.rule.epsilon;
      if (part == 1) c[i] = 2.0f * Sigmoid(c[i]);
    }
    if (args.coefficients.cols > n) Sinkhorn(c + 2 * n, args.rule);

    for (int col = 0; col < args.out.cols; ++col) {
      float sum = 0;
      for (int i = 0; i < n; ++i) sum = fmaf(c[i], x[i * args.out.cols + col], sum);
      args.out.Set(row, col, sum);
    }
  }
}

void ReferenceOps::WriteStreams(const WriteStreamsArgs& args) {
  const int width = args.delta.cols;
  const int n = args.x.cols / width;
  const auto round = [&](float x) { return RoundTo(args.x.dtype, x); };
  for (int row = 0; row < args.x.rows; ++row) {
    const std::vector<float> x = reference::RowOf(args.x, row);
    std::vector<float> c = reference::RowOf(args.coefficients, row);
    std::ranges::transform(c, c.begin(), round);
    for (int j = 0; j < n; ++j) {
      for (int col = 0; col < width; ++col) {
        float mixed = 0;
        for (int i = 0; i < n; ++i) mixed = fmaf(c[(2 + i) * n + j], x[i * width + col], mixed);
        args.x.Set(row, j * width + col, round(c[n + j] * args.delta.Get(row, col)) + round(mixed));
      }
    }
  }
}

}  // namespace lockstep
