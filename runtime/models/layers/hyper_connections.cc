#include "runtime/models/layers/hyper_connections.h"

namespace lockstep {

void HyperConnections::LayOut(Arena& arena, int tokens, DType dtype) {
  streams_ = arena.Rows(tokens, config_.streams.streams * config_.hidden_size, dtype);
  coefficients_ = arena.Rows(tokens, config_.streams.coefficients(), DType::kF32);
}

void HyperConnections::Begin(const Matrix& embedded) {
  for (int col = 0; col < streams_.cols; col += embedded.cols) {
    ops_.CopyRows(
        {.count = embedded.rows, .from = embedded, .to = streams_.Cols(col, embedded.cols)});
  }
}

// The product comes before the division by the RMS, which saves an fp32 copy of the streams.
void HyperConnections::Read(const StreamWeights& weights, const Matrix& out) {
  const Matrix x = streams_.Rows(0, out.rows);
  const Matrix logits = coefficients_.Rows(0, out.rows).Cols(0, weights.coefficients);
  ops_.RouterLogits({.x = x, .weight = weights.projection, .out = logits});
  ops_.ReadStreams(
      {x, logits, weights.scale, weights.base, config_.norm_epsilon, config_.streams, out});
}

void HyperConnections::Write(const Matrix& delta) {
  ops_.WriteStreams({streams_.Rows(0, delta.rows), delta, coefficients_.Rows(0, delta.rows)});
}

}  // namespace lockstep
