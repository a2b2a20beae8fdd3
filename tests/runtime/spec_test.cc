#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "kernels/reference/reference.h"
#include "runtime/executor/footprint.h"
#include "runtime/models/decoder.h"
#include "runtime/spec/fingerprint.h"
#include "runtime/spec/numerics.h"
#include "tests/runtime/dummy_model.h"

namespace lockstep {
namespace {

template <typename Part>
Part& MixerOf(ModelSpec& spec, int layer) {
  return std::get<Part>(spec.layers[layer].mixer);
}

TEST(Fingerprint, ChangesWithAnyFieldOfAnyOneLayer) {
  ModelSpec spec = HybridSpec();
  std::set<std::string> seen;
  const auto expect_new = [&](const char* what) {
    EXPECT_TRUE(seen.insert(NumericsFingerprint(spec, ResolveRounding(spec, {}))).second) << what;
  };
#define CHANGE(statement) statement, expect_new(#statement)
  expect_new("nothing");
  Gqa& gqa = MixerOf<Gqa>(spec, 3);
  for (int* size : {&gqa.heads, &gqa.kv_heads, &gqa.head_dim}) CHANGE(*size *= 2);
  CHANGE(gqa.window = 7);
  auto& net = MixerOf<GatedDeltaNet>(spec, 5);
  for (int* size :
       {&net.key_heads, &net.value_heads, &net.key_dim, &net.value_dim, &net.conv_taps}) {
    CHANGE(*size *= 2);
  }
  for (bool* flag : {&gqa.qkv_bias, &gqa.output_bias, &gqa.qk_norm, &gqa.sinks, &gqa.output_gate}) {
    CHANGE(*flag = !*flag);
  }
  Mla& mla = MixerOf<Mla>(spec, 1);
  for (int* size :
       {&mla.heads, &mla.q_lora_rank, &mla.kv_lora_rank, &mla.qk_nope_head_dim, &mla.v_head_dim}) {
    CHANGE(*size *= 2);
  }
  CHANGE(mla.interleaved_rope = false);
  IndexerSpec& indexer = mla.indexer.emplace(IndexerSpec{16, 16, 5});
  for (int* size : {&indexer.heads, &indexer.dim, &indexer.top_k}) CHANGE(*size *= 2);
  CHANGE(indexer.interleaved_rope = false);
  CHANGE(mla.indexer.reset());
  CHANGE(mla.top_k = 0);
  auto& hca = MixerOf<CompressedAttention>(spec, 4);
  for (int* size : {&hca.heads, &hca.head_dim, &hca.q_lora_rank, &hca.window, &hca.output_groups,
                    &hca.output_rank, &hca.ratio}) {
    CHANGE(*size *= 2);
  }
  Mlp& mlp = std::get<Mlp>(spec.layers[1].ffn);
  Moe& moe = std::get<Moe>(spec.layers[2].ffn);
  for (int* size : {&mlp.width, &moe.experts, &moe.width, &moe.rule.top_k, &moe.rule.num_groups,
                    &spec.vocab_size, &spec.hidden_size}) {
    CHANGE(*size *= 2);
  }
  CHANGE(moe.shared_width = moe.width / 2);
  CHANGE(moe.shared_width = moe.width);
  CHANGE(moe.swiglu_form = SwiGluForm::kOai);
  CHANGE(spec.final_norm.form = NormForm::kRoundsOnce);
  CHANGE(spec.final_norm.form = NormForm::kZeroCentered);
  CHANGE(moe.rule.scoring = Scoring::kSigmoid);
  for (bool* flag : {&mlp.bias, &moe.hashed, &moe.bias, &moe.shared_gate, &moe.rule.normalize,
                     &spec.tied_embeddings}) {
    CHANGE(*flag = !*flag);
  }
  for (float* value :
       {&gqa.scale, &mla.scale, &hca.scale, &mlp.swiglu_limit, &moe.swiglu_limit, &moe.rule.scale,
        &spec.layers[4].norm.epsilon, &spec.final_norm.epsilon, &spec.embedding_multiplier,
        &spec.residual_multiplier, &spec.logits_divisor, &spec.ropes[0].table_factor}) {
    CHANGE(*value = 0.125f);
  }
  spec.ropes.push_back(spec.ropes[0]);
  spec.ropes[0].name = "first";
  spec.ropes[1].name = "second";
  CHANGE(spec.layers[0].rope_index = 1);
  CHANGE(spec.layers[3].rope_index = 1);
  CHANGE((spec.hyper_connections = {2, 3, 1e-6f}));
#undef CHANGE
}

TEST(Numerics, NameTheLayerOfAHybridModelThatDiffers) {
  const ModelSpec spec = HybridSpec();
  ModelSpec other = spec;
  MixerOf<CompressedAttention>(other, 4).window = 5;
  const absl::Status status =
      CompareNumerics({DescribeNumerics(spec, {}), "here"}, {DescribeNumerics(other, {}), "there"});
  EXPECT_EQ(status.message(), "sliding_window[4] is 3 here and 5 there");
}

TEST(Decoder, GroupsTheLayersWithEqualNeedsOfTheCache) {
  ModelSpec spec = HybridSpec();
  spec.layers.push_back(spec.layers[2]);
  ReferenceBackend backend(Arithmetic::kFma);
  Arena nowhere;
  const CacheSpec cache = DeclareModel(spec, {}, {}, backend.packer(), nowhere).cache;
  std::vector<std::pair<CacheGroupSpec::Kind, size_t>> groups;
  groups.reserve(cache.groups.size());
  for (const CacheGroupSpec& group : cache.groups) {
    groups.emplace_back(group.kind, group.columns.size());
  }
  // Each GQA, DSA and CSA layer has two columns of full attention, and HCA one.
  EXPECT_EQ(groups, (decltype(groups){{FullAttention(), 11},
                                      {SlidingWindow{5}, 4},
                                      {SlidingWindow{11}, 2},
                                      {Recurrent(), 2},
                                      {SlidingWindow{8}, 2}}));
}

TEST(Decoder, NeedsNoMoreScratchForMoreLayers) {
  const auto scratch_bytes = [](const ModelSpec& spec) {
    ReferenceBackend backend(Arithmetic::kFma);
    Arena weights, activations, scratch;
    const RoundingPlan rounding;
    Decoder(spec, rounding, {})
        .Declare(backend.packer(), {64, 1, 64}, {weights, activations, scratch});
    return scratch.size();
  };
  const ModelSpec hybrid = HybridSpec();
  size_t largest = 0;
  for (const LayerSpec& layer : hybrid.layers) {
    ModelSpec alone = hybrid;
    alone.layers = {layer};
    largest = std::max(largest, scratch_bytes(alone));
  }
  EXPECT_GT(largest, 0);
  EXPECT_EQ(scratch_bytes(hybrid), largest);
}

TEST(Runner, RefusesAStepWhoseExpertRowsWouldOverflow) {
  ModelSpec spec = SpecOf(kTinyConfig);
  for (LayerSpec& layer : spec.layers) {
    Moe& moe = std::get<Moe>(layer.ffn);
    moe.experts = moe.rule.top_k = 1 << 13;
  }
  ReferenceBackend backend(Arithmetic::kFma);
  EXPECT_THAT(
      MeasureFootprint(spec, {.max_num_batched_tokens = 1 << 18}, {}, backend).status().message(),
      testing::HasSubstr("with 8192 experts a token passes 2^30 rows"));
}

}  // namespace
}  // namespace lockstep
