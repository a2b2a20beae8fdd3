// RoPE as an op of its own, for the mixers that do not fuse it with their projection.
#pragma once

#include "runtime/models/layers/builder.h"

namespace lockstep {

// One of a layer's rotations.
class Rotary {
 public:
  Rotary() = default;
  // In heads of `head_dim`, from channel `first` on.
  Rotary(const Builder& builder, int layer, int head_dim, int first, bool interleaved,
         RoundingPlan::Rope rounding) {
    const int rope = builder.spec.layer(layer).rope_index;
    args_ = {.head_dim = head_dim,
             .rotary_dim = builder.spec.ropes[rope].rotary_dim(),
             .table = builder.rope_tables[rope],
             .fp32 = rounding.fp32,
             .form = {first, interleaved, rounding.downcast_table}};
  }

  void Run(Ops& ops, const Matrix& x, const int32_t* positions, const Matrix& out,
           bool inverse = false) const {
    RopeArgs args = args_;
    args.x = x;
    args.positions = positions;
    args.out = out;
    args.form.inverse = inverse;
    ops.Rope(args);
  }

 private:
  RopeArgs args_;
};

}  // namespace lockstep
