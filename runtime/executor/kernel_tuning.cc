#include "runtime/executor/kernel_tuning.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "base/log.h"
#include "runtime/executor/graph_padding.h"

namespace lockstep {
namespace {

using GemmKind = GemmShape::Kind;

// The sizes of the decode graphs, and then powers of two up to the largest step.
std::vector<int> TokenCounts(const Scheduler::Limits& limits) {
  std::vector<int> counts = {1};
  while (counts.back() < limits.max_tokens) {
    const int next = counts.back() + 1;
    counts.push_back(next <= limits.max_sequences
                         ? GraphRows(next, limits)
                         : std::min<int>(std::bit_ceil<unsigned>(next), limits.max_tokens));
  }
  return counts;
}

class GemmList {
 public:
  GemmList(const Model& model, std::map<GemmShape, ModelGemms>& gemms)
      : gemms_(gemms), max_tokens_(model.scheduling.max_tokens), config_(model.config) {}

  void AddLayer(const LayerWeights& layer) {
    const auto& [grouped, latent, windowed] = std::tie(layer.grouped, layer.latent, layer.windowed);
    Add(GemmKind::kDense, {grouped.qkv}, grouped.qkv_bias == nullptr);
    if (const auto qkv = gemms_.find(GemmShape::Of(GemmKind::kDense, grouped.qkv, false));
        qkv != gemms_.end()) {
      qkv->second.head_dim = config_.head_dim;
      qkv->second.kv_heads = config_.kv_heads;
    }
    Add(GemmKind::kDense, {grouped.output}, grouped.output_bias == nullptr);
    for (const Weight& weight :
         {latent.down, latent.q_up, latent.output, latent.index_q, windowed.down, windowed.q_up,
          windowed.output, windowed.compress, windowed.index_q}) {
      Add(GemmKind::kDense, {weight});
    }
    for (const Weight& weight : {latent.key_up, latent.value_up, windowed.output_down}) {
      Add(GemmKind::kBlockDiagonal, {weight});
    }
    AddMlp(GemmKind::kDense, layer.dense);
    AddMlp(GemmKind::kDense, layer.moe.shared);
    AddMlp(GemmKind::kExperts, layer.moe.experts);
  }

  void AddHead(const Weight& weight, DType logits) {
    const bool plain = logits == DType::kBf16 && weight.rows % ForwardPass::kLogitsMultiple == 0;
    Add(GemmKind::kDense, {weight}, plain, Runner::kLogitRows);
  }

 private:
  void AddMlp(GemmKind kind, const MlpWeights& mlp) {
    Add(kind, {mlp.gate, mlp.up});
    Add(kind, {mlp.down}, mlp.down_bias == nullptr);
  }

  // With several ranks, all ranks' tokens meet a share of the experts, so the rows stay as many.
  void Add(GemmKind kind, const ModelGemms::Layer& layer, bool plain = true,
           int max_tokens = INT_MAX) {
    if (layer.weight.rows == 0 || layer.weight.dtype != DType::kBf16) return;
    ModelGemms& gemms = gemms_[GemmShape::Of(kind, layer.weight, layer.up.rows > 0)];
    // Block-diagonal weights of one shape may differ in their blocks, and a trial has one number.
    if (!gemms.layers.empty() && gemms.layers[0].weight.groups != layer.weight.groups) return;
    gemms.layers.push_back(layer);
    gemms.plain |= plain;
    gemms.rows_per_token = kind == GemmKind::kExperts ? config_.moe.rule.top_k : 1;
    gemms.max_tokens = std::max(gemms.max_tokens, std::min(max_tokens, max_tokens_));
  }

  std::map<GemmShape, ModelGemms>& gemms_;
  const int max_tokens_;
  const ModelConfig& config_;
};

}  // namespace

absl::StatusOr<TuningRequest> MakeTuningRequest(const Model& model, const ModelOptions& options) {
  TuningRequest request{.token_counts = TokenCounts(model.scheduling),
                        .measure = options.autotune,
                        .fixed = options.kernel_choices};
  const Weights& weights = model.weights->weights();
  GemmList list(model, request.gemms);
  for (const LayerWeights& layer : weights.layers) list.AddLayer(layer);
  list.AddHead(weights.lm_head, model.precision.logits_dtype());
  LS_RETURN_IF_ERROR(WithContext(request.Check(), "--kernel-choices"));
  return request;
}

absl::Status TuneKernels(Model& model, TuningRequest request) {
  const auto start = std::chrono::steady_clock::now();
  request.progress = [&] { model.group->Progress(); };
  const absl::StatusOr<std::vector<std::string>> lines =
      model.group->Watched([&] { return model.backend->device().Tune(request); });
  LS_RETURN_IF_ERROR(WithContext(lines.status(), "autotune"));
  for (const std::string& line : *lines) LogInfo("autotune: %s", line);
  LogInfo("autotune: done after %.1f s",
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return absl::OkStatus();
}

}  // namespace lockstep
