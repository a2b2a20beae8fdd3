// What lies between the sublayers: a residual sum or hyper-connections, and the norms.
#pragma once

#include <memory>
#include <string>

#include "runtime/models/layers/sublayer.h"

namespace lockstep {

// Its inputs are numbered: that of each sublayer in order, and then that of the head.
class Residual {
 public:
  virtual ~Residual() = default;

  // In place of all that it had.
  virtual void Declare(Builder& builder) = 0;
  // Adds the next input. `norm` is the module that normalises it, and `connection` begins the names
  // of its hyper-connection's tensors.
  virtual void DeclareInput(Builder& builder, const std::string& norm, NormSpec spec,
                            const std::string& connection) = 0;

  // Where the embeddings of that many tokens go.
  virtual Matrix embeddings(int tokens) const = 0;
  // Each leaves an input in `x`: the first, or `next` once the result before it has been added.
  virtual void Begin(const Pass& pass, const Matrix& x) const = 0;
  virtual void Advance(const Pass& pass, const Sublayer::Result& result, int next,
                       const Matrix& x) const = 0;
};

std::unique_ptr<Residual> MakeResidualSum();
std::unique_ptr<Residual> MakeHyperConnections(const HyperConnectionRule& rule);

}  // namespace lockstep
