// A model's GEMMs. Each owns its weight and bias, and is made known to the tuner when it is
// declared. Tensor parallelism divides a GEMM's outputs and never its inputs, so that every sum is
// the one that a single rank computes.
#pragma once

#include <climits>
#include <string>
#include <vector>

#include "runtime/models/layers/builder.h"

namespace lockstep {

// What the tuner needs to know of a GEMM, beside its weights.
struct GemmUse {
  GemmShape::Kind kind = GemmShape::Kind::kDense;
  int rows_per_token = 1;
  int max_tokens = INT_MAX;     // in one call, if that is less than a step's
  bool library_may_run = true;  // as far as its output goes; see ModelGemms::plain
  int head_dim = 0;             // These two are for the projection of ProjectQkv.
  int kv_heads = 0;
};

class Linear {
 public:
  using Parts = std::vector<TableBuilder::Part>;

  Linear() = default;
  // Declares the weights of modules that share their input, so that one GEMM serves them all. This
  // rank computes its share of their `outputs`.
  Linear(Builder& builder, const Parts& parts, const Extent& inputs, const Partition& outputs = {},
         bool bias = false, const GemmUse& use = {});
  // Over tensors that the caller has declared.
  Linear(Builder& builder, const Weight& weight, const float* bias, const GemmUse& use);

  int outputs() const { return weight_.rows; }

  MatMulArgs Args(const Matrix& x, const Matrix& out, const RowGroups& groups = {}) const {
    MatMulArgs args{x, weight_, bias_, groups, out};
    args.groups.bias_stride = weight_.rows;
    return args;
  }
  // Returns the rows of `room` that it has written: one for each of x.
  Matrix Run(Ops& ops, const Matrix& x, const Matrix& room, const RowGroups& groups = {}) const {
    const Matrix out = room.Rows(0, x.rows);
    if (outputs() > 0) ops.MatMul(Args(x, out, groups));
    return out;
  }
  // The same for a block-diagonal weight. Its blocks are spread evenly over the columns of both.
  Matrix RunBlocks(Ops& ops, const Matrix& x, const Matrix& room) const {
    const Matrix out = room.Rows(0, x.rows);
    if (weight_.groups == 0) return out;
    ops.BlockMatMul({x, x.cols / weight_.groups, weight_, out, out.cols / weight_.groups});
    return out;
  }

 private:
  Weight weight_;
  const float* bias_ = nullptr;
};

// A projection to the hidden size, whose outputs the ranks divide and then gather.
class ColumnParallelLinear {
 public:
  ColumnParallelLinear() = default;
  ColumnParallelLinear(Builder& builder, const std::string& module, const Extent& inputs,
                       bool bias = false);

  // As Linear's.
  Matrix Run(Ops& ops, const Matrix& x, const Matrix& room) const;

 private:
  Linear linear_;
  ColumnGather gather_;
};

// down(SwiGLU(gate(x), up(x))), for a dense MLP or for all of a rank's experts. If it is split, the
// ranks gather the activation, and each is left with its columns of the result.
class FeedForward {
 public:
  struct Tensors {
    Weight gate, up, down;
    const float *gate_bias = nullptr, *up_bias = nullptr, *down_bias = nullptr;  // of each group
    Partition width;                                                             // of gate and up
  };
  // As in SwiGluArgs, before the limit is rounded.
  struct Activation {
    float limit = kInfinity;
    SwiGluForm form = SwiGluForm::kSilu;
  };

  FeedForward() = default;
  // Declares a dense one, whose modules' names start with `prefix`. It is split as by
  // Builder::Split.
  FeedForward(Builder& builder, const std::string& prefix, const Extent& width, bool bias,
              Activation activation);
  // Over tensors that the caller has declared, for up to `max_rows` rows of output.
  FeedForward(Builder& builder, const Tensors& tensors, Activation activation, const GemmUse& use,
              int max_rows);

  Matrix Run(Ops& ops, const Matrix& x, const Matrix& out, const RowGroups& groups = {}) const;
  // The halves of Run, for a caller that has more to gather between them.
  ColumnGather::Pending Activate(Ops& ops, const Matrix& x, int rows,
                                 const RowGroups& groups = {}) const;
  Matrix Project(Ops& ops, const Matrix& out, const RowGroups& groups = {}) const;
  // What the last Run's SwiGLU gave.
  const Matrix& activation() const { return gated_.out; }

 private:
  GatedMatMulArgs gated_;  // Its `out` is scratch, with room for the most rows.
  ColumnGather gather_;
  Linear down_;
};

}  // namespace lockstep
