// An OpCase for each op, from a description of its shape and options.
#pragma once

#include "kernels/check/block_layout.h"
#include "kernels/check/op_case.h"
#include "kernels/check/quantized_noise.h"

namespace lockstep::check {

// rowwise_cases.cc

struct RowsSpec {
  int rows = 0;
  int cols = 0;
  DType dtype = DType::kBf16;
  Flavor flavor = Flavor::kSmooth;
};

// The ops whose cases need nothing but a shape. The self-check runs them at one small shape and the
// conformance suite at many, so an op that joins this list needs no other entry.
std::vector<OpCase> RowwiseCases(RowsSpec spec);

OpCase EmbedCase(RowsSpec spec, int vocabulary, bool packed);
OpCase GatherCase(RowsSpec spec, DType to);
OpCase ScatterCase(RowsSpec spec);
// Some of `from_rows` and some of `to_rows` are kNoRow.
OpCase SkippingCopyCase(RowsSpec spec, DType to);
OpCase FillWeightCase(RowsSpec spec);
OpCase ScaleCase(RowsSpec spec, float multiplier, float divisor);
OpCase AddCase(RowsSpec spec, float multiplier);
OpCase SwiGluCase(RowsSpec spec, float limit = kInfinity, SwiGluForm form = SwiGluForm::kSilu);
OpCase GatedNormCase(RowsSpec spec, int width);
OpCase SigmoidGateCase(RowsSpec spec, bool weighted);
// These two work in place when `out` is the input's type.
OpCase RmsNormCase(RowsSpec spec, int width, bool high_precision, DType out, bool weighted = true);
OpCase RopeCase(RowsSpec spec, int head_dim, int rotary_dim, bool fp32, DType out,
                RopeForm form = {});

// gemm_cases.cc

struct GemmSpec {
  std::vector<int> group_rows;  // one entry: a dense GEMM
  int outputs = 0;
  int inputs = 0;
  DType dtype = DType::kBf16;
  bool packed = true;
  bool bias = false;
  bool gather = false;
  float limit = kInfinity;  // of a gated GEMM
  Quantization quantization;
  // These three are for a quantised weight.
  Scales scales = Scales::kPowersOfTwo;
  bool rewrite = false;
  bool dequantize = false;    // the op gets the bf16 values that it stands for
  bool group_biases = false;  // `bias` differs from group to group
  SwiGluForm form = SwiGluForm::kSilu;
};

struct BlockSpec {
  int rows = 0;
  int groups = 0;
  int outputs = 0;
  int out_step = 0;
  int inputs = 0;
  int x_step = 0;
  DType dtype = DType::kBf16;
  bool packed = true;
};

OpCase MatMulCase(const GemmSpec& spec, DType out);
OpCase GatedMatMulCase(const GemmSpec& spec);
OpCase BlockMatMulCase(const BlockSpec& spec);

// attention_case.cc

struct AttentionSpec {
  std::vector<Sequence> sequences;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int block_size = 0;  // 0: contiguous K and V
  DType dtype = DType::kBf16;
  float sharpness = 1;  // the spread of the scaled scores
  // For each sequence, or empty: the leading keys and values that it has in common with the one
  // before it. Whole KV blocks of those are the same KV blocks.
  std::vector<int> common_keys;
  int spoilt_sequence = -1;  // its last value is NaN
  bool planned = true;       // by Device::PlanAttention
  int window = 0;
  bool sinks = false;
};

OpCase AttentionCase(const AttentionSpec& spec);

// recurrent_cases.cc

struct RecurrentLayout {
  enum class Start : uint8_t {
    kNew,       // from zeros
    kStored,    // from a row that stays as it is
    kInPlace,   // from the row that its first store overwrites
    kPrevious,  // from the first store of the sequence before it
    kPadding,   // from zeros, and it stores nothing
  };
  struct Sequence {
    int tokens;
    Start start;
  };

  std::vector<Sequence> sequences;
  int every = INT_MAX;       // A sequence stores after so many tokens each, and after its last.
  bool keeps_states = true;  // A trainer's batch has none.

  int rows() const;
  std::string Name() const;
};

struct DeltaRuleSpec {
  RecurrentLayout layout;
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  DType dtype = DType::kBf16;
  Flavor flavor = Flavor::kSmooth;
};

OpCase CausalConvCase(const RecurrentLayout& layout, int channels, int taps, DType dtype,
                      Flavor flavor = Flavor::kSmooth);
OpCase DeltaRuleCase(const DeltaRuleSpec& spec);

// sparse_cases.cc

struct SparseSpec {
  BlockLayout layout;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int ratio = 0;  // 0: no distant keys
  int top_k = 0;  // 0: all that are visible
  int window = 0;
  bool sinks = false;
  DType dtype = DType::kBf16;
  float sharpness = 1;
};

struct SelectSpec {
  BlockLayout layout;
  int heads = 0;
  int key_dim = 0;
  int ratio = 1;
  int top_k = 0;
  DType dtype = DType::kBf16;
  Flavor flavor = Flavor::kSmooth;
  // Scores differ in their last bits alone, so that the choice shows how they were added up.
  bool close = false;
};

struct PoolSpec {
  BlockLayout layout;
  int cols = 0;
  int ratio = 0;
  bool overlap = false;
  DType dtype = DType::kBf16;
  Flavor flavor = Flavor::kSmooth;
};

OpCase SparseAttentionCase(const SparseSpec& spec);
OpCase SelectCase(const SelectSpec& spec);
OpCase PoolCase(const PoolSpec& spec);

// hyper_connection_cases.cc

// `spec` is that of one stream.
OpCase ReadStreamsCase(RowsSpec spec, HyperConnectionRule rule, bool gates_only);
OpCase WriteStreamsCase(RowsSpec spec, int streams);

// routing_cases.cc

OpCase RouterLogitsCase(RowsSpec spec, int experts, DType out);
OpCase RouteCase(RowsSpec logits, RoutingRule rule, DType weight_rounding, bool table = false);
// Tokens choose among the first `used` experts only.
OpCase DispatchCase(int tokens, int top_k, int experts, int used);
// What a rank does with all ranks' tokens: LookUp, Dispatch and MatMul for `count` of the experts,
// and CopyRows back to their slots.
OpCase ShareCase(RowsSpec spec, int top_k, int experts, int first, int count);
OpCase CombineCase(RowsSpec spec, int top_k, int experts);

// The arguments of four of those, for some of the rows.
RouterLogitsArgs NoisyRouterLogits(Rig& rig, RowsSpec spec, RowRange rows, int experts, DType out);
RouteArgs RouteOf(Rig& rig, const Matrix& logits, Flavor bias, RoutingRule rule, DType rounding);
// Has the experts chosen by a table.
void AddTable(Rig& rig, RowRange rows, RouteArgs& args);
DispatchArgs DispatchOf(Rig& rig, const int32_t* expert_ids, int tokens, int top_k, int experts);
void Collect(Rig& rig, const DispatchArgs& args);
CombineArgs NoisyCombine(Rig& rig, RowsSpec spec, RowRange rows, int top_k, int experts);

// fused_cases.cc

struct QkvSpec {
  int kv_heads = 0;
  int head_dim = 0;
  int rotary_dim = 0;
  bool rope_fp32 = false;
  bool norm = false;
  bool high_precision = false;  // and k stays fp32
  bool rounds_once = false;     // the norms have high precision, whatever becomes of k
};

OpCase AddNormCase(RowsSpec spec, bool dense, int top_k, float multiplier,
                   bool high_precision = false);
OpCase PrepareQkvCase(RowsSpec q, const QkvSpec& spec);
// The projection has `further` columns after v.
OpCase ProjectQkvCase(RowsSpec q, const QkvSpec& spec, int inputs, int further = 0);
OpCase FusedRouterCase(RowsSpec x, int experts, DType logits, RoutingRule rule, bool table = false);
// RouterLogits and FusedRouter, each with a bias on the logits.
OpCase BiasedRouterCase(RowsSpec x, int experts, DType logits);
// FusedRouter with its Dispatch.
OpCase RouterDispatchCase(RowsSpec x, int experts, RoutingRule rule);

// sampling_cases.cc

OpCase PenalizeCase(int rows, int vocabulary, bool additive = false);
// The rows go through many settings of temperature, top-k, top-p, min-p and the random word.
OpCase SampleCase(RowsSpec logits, bool keep = false);
OpCase UntruncatedSampleCase(RowsSpec logits);
OpCase LogProbsCase(RowsSpec logits, int top = 0);
OpCase FeedCase(int rows);

inline std::string Describe(const char* op, const RowsSpec& spec) {
  constexpr const char* kFlavors[] = {"", " tied", " extreme"};
  return std::string(op) + " " + NameOf(spec.dtype) + " " + std::to_string(spec.rows) + "x" +
         std::to_string(spec.cols) + kFlavors[static_cast<int>(spec.flavor)];
}

inline std::string Describe(const RoutingRule& rule, bool table) {
  constexpr const char* kScorings[] = {"softmax", "sigmoid", "sqrt-softplus"};
  return "top " + std::to_string(rule.top_k) + " by " + kScorings[static_cast<int>(rule.scoring)] +
         " in " + std::to_string(rule.top_groups) + " of " + std::to_string(rule.num_groups) +
         " groups" + (rule.normalize ? ", normalised" : "") + (table ? ", from a table" : "");
}

inline Matrix NoisyInput(Rig& rig, const RowsSpec& spec, RowRange rows, uint64_t seed,
                         float scale = 1) {
  return rig.Input(rows, spec.cols, spec.dtype, Noise(seed, scale, spec.flavor));
}

}  // namespace lockstep::check
