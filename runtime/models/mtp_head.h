// The multi-token prediction (MTP) head: one more decoder layer, whose output drafts a token.
//
// With h a hidden state and x the token that follows it, the output is
// norm(layer(projection([norm(embedding(x)), norm(h)]))).
#pragma once

#include <memory>

#include "runtime/models/layers/embedding.h"
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/residual.h"

namespace lockstep {

class MtpHead {
 public:
  explicit MtpHead(const MtpSpec& spec);

  // After all of the model, whose embedding it shares.
  void Declare(Builder& builder, const Embedding& embedding);

  // Token t takes next_ids[t], and row rows[t] of `hidden`, or row t if `rows` is null. `hidden`
  // may be the last output. `room` has a hidden state's width, and is overwritten.
  void Run(const Pass& pass, const int32_t* next_ids, const Matrix& hidden, const int32_t* rows,
           const Matrix& room) const;

  // It lasts until the next Run.
  const Matrix& output() const { return x_; }

 private:
  const std::unique_ptr<Sublayer> mixer_, ffn_;
  const std::unique_ptr<Residual> residual_;
  Embedding embedding_;
  const float *embedding_norm_ = nullptr, *hidden_norm_ = nullptr;
  float epsilon_ = 0;
  bool high_precision_ = false;
  ColumnParallelLinear projection_;
  Matrix joined_;  // the projection's input
  Matrix x_;
};

}  // namespace lockstep
