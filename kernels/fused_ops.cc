// What each fused op means, in plain ops.

#include "kernels/ops.h"

namespace lockstep {

Matrix Ops::SublayerResult(const Matrix& dense, CombineArgs routed, const Matrix& room) {
  if (routed.top_k == 0) return dense;
  routed.out = room;
  Combine(routed);
  if (dense.cols > 0) Add({.x = room, .delta = dense});
  return room;
}

void Ops::AddNorm(const AddNormArgs& args) {
  Add({args.x, SublayerResult(args.dense, args.routed, args.out), args.multiplier});
  RmsNorm({args.x, args.weight, args.x.cols, args.epsilon, args.high_precision, args.out});
}

void Ops::PrepareQkv(const PrepareQkvArgs& args) {
  const auto normalize = [&](const Matrix& x, const float* weight, const Matrix& out) {
    RmsNorm({x, weight, args.head_dim, args.epsilon, args.high_precision, out});
  };
  const auto rotate = [&](const Matrix& x, bool fp32, const Matrix& out) {
    Rope({x, args.head_dim, args.rotary_dim, args.positions, args.table, fp32, out});
  };
  const bool k_stays_fp32 = args.k_fp32.cols > 0;
  const Matrix normed_k = k_stays_fp32 ? args.k_fp32 : args.k;
  if (args.q_norm != nullptr) {
    normalize(args.q, args.q_norm, args.q);
    normalize(args.k, args.k_norm, normed_k);
  }
  rotate(args.q, args.rope_fp32, args.q);
  rotate(normed_k, args.rope_fp32 || k_stays_fp32, args.k);
  CopyRows({.count = args.k.rows, .from = args.k, .to = args.k_cache, .to_rows = args.cache_rows});
  CopyRows({.count = args.v.rows, .from = args.v, .to = args.v_cache, .to_rows = args.cache_rows});
}

void Ops::ProjectQkv(const ProjectQkvArgs& args) {
  MatMul(args.projection);
  PrepareQkv(args.prepare);
}

void Ops::FusedRouter(const FusedRouterArgs& args) {
  RouterLogits(args.logits);
  Route(args.route);
  if (args.dispatch.num_experts > 0) Dispatch(args.dispatch);
}

void Ops::JoinColumns(const JoinColumnsArgs& args) {
  for (int i = 0; i < args.count; ++i) {
    const Matrix piece = args.Piece(args.cuts[i], args.cuts[i + 1]);
    CopyRows({.count = piece.rows, .from = piece, .to = args.out.Cols(args.cuts[i], piece.cols)});
  }
}

void Ops::BlockMatMul(const BlockMatMulArgs& args) {
  for (int group = 0; group < args.weight.groups; ++group) {
    MatMul({.x = args.x.Cols(group * args.x_step, args.weight.cols),
            .weight = args.weight.Single(group),
            .out = args.out.Cols(group * args.out_step, args.weight.rows)});
  }
}

}  // namespace lockstep
