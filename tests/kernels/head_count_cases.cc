// Real models whose heads fill no tile evenly, in prefill and in decode.

#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/variants.h"

namespace lockstep::check {

// Qwen2.5 has 5, 6 or 7 query heads to a KV head, so a token's heads straddle tiles of rows.
std::vector<OpCase> OddGqaRatioCases() {
  struct Shape {
    int heads, kv_heads, head_dim;
  };
  constexpr Shape kShapes[] = {{14, 2, 64}, {12, 2, 128}, {28, 4, 128}, {40, 8, 128}};
  std::vector<OpCase> cases;
  for (const auto& [heads, kv_heads, head_dim] : kShapes) {
    // A whole prefill, a later chunk, and decodes.
    cases.push_back(AttentionCase({{{15, 15}, {2, 66}}, heads, kv_heads, head_dim, 16}));
    cases.push_back(AttentionCase({{{1, 70}, {1, 3}}, heads, kv_heads, head_dim, 16}));
    for (const int tokens : {1, 17}) {
      cases.push_back(
          ProjectQkvCase({tokens, heads * head_dim}, {kv_heads, head_dim, head_dim}, 16));
    }
  }
  // Small heads make longer sequences affordable.
  for (const int ratio : {5, 6, 7}) {
    for (const DType dtype : kTypes) {
      cases.push_back(AttentionCase({{{30, 30}, {3, 514}, {1, 520}}, 2 * ratio, 2, 16, 16, dtype}));
    }
    // More samples of one prompt than a thread block has rows for.
    AttentionSpec group{{}, ratio, 1, 16, 16};
    for (int sample = 0; sample < 14; ++sample) {
      group.sequences.push_back({1, 130 + sample});
      group.common_keys.push_back(sample > 0 ? 128 : 0);
    }
    cases.push_back(AttentionCase(group));
  }
  return cases;
}

// GLM-4.7-Flash's MLA has 20 heads, and a KV rank of 512. A query head has 192 channels without
// RoPE and 64 with it, and a value head has 256.
std::vector<OpCase> TwentyHeadMlaCases() {
  constexpr int kHeads = 20;
  return {
      // A whole prefill with a later chunk, and decodes over one span and two.
      SparseAttentionCase({{{{5, 5}, {2, 66}}, 16}, kHeads, 576, 512, 1}),
      SparseAttentionCase({{{{1, 514}, {1, 3}}, 16}, kHeads, 576, 512, 1}),
      SparseAttentionCase({{{{3, 3}, {1, 66}}, 0}, kHeads, 576, 512, 1, 0, 0, false, kF32}),
      RopeCase({3, kHeads * 256}, 256, 64, /*fp32=*/false, kBf16, {192, /*interleaved=*/true}),
      // The absorbed key projection and the value projection. A prefill's have fewer outputs here.
      BlockMatMulCase({1, kHeads, 512, 576, 192, 256}),
      BlockMatMulCase({1, kHeads, 256, 256, 512, 512}),
      BlockMatMulCase({19, kHeads, 16, 576, 192, 256}),
      BlockMatMulCase({19, kHeads, 16, 256, 512, 512}),
  };
}

}  // namespace lockstep::check
