#pragma once

#include "kernels/arena.h"
#include "runtime/spec/model_spec.h"
#include "runtime/weights/weights.h"

namespace lockstep {

// Hyper-connections: several residual streams, of which each sublayer reads a mixture, and which
// are mixed with one another when it writes.
class HyperConnections {
 public:
  // The references must outlive it.
  HyperConnections(Ops& ops, const ModelConfig& config) : ops_(ops), config_(config) {}

  void LayOut(Arena& arena, int tokens, DType dtype);

  // Every stream begins as the embedding.
  void Begin(const Matrix& embedded);
  void Read(const StreamWeights& weights, const Matrix& out);
  // By the coefficients of the last Read.
  void Write(const Matrix& delta);

 private:
  Ops& ops_;
  const ModelConfig& config_;
  Matrix streams_, coefficients_;
};

}  // namespace lockstep
