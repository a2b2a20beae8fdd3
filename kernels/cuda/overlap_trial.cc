#include "kernels/cuda/overlap_trial.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/trial_memory.h"

namespace lockstep::cuda {
namespace {

// A layer whose grids are about as large as the GPU. Every layer reuses the buffers of the one
// before, so a kernel that does not wait finds plausible values that are wrong.
class TrialLayer {
 public:
  static constexpr int kTokens = 2;

  TrialLayer(Device& device, Stream& stream, TrialMemory& memory, int multiprocessors)
      : stream_(stream), hidden_(kHeadDim * std::clamp(multiprocessors / 4, 1, 32)) {
    const auto weight = [&](int groups, int rows, int cols) {
      const float reach = 2 / std::sqrt(static_cast<float>(cols));
      void* data = memory.Noise(memory.Rows(groups * rows, cols), reach).data;
      return Weight{data, DType::kBf16, groups, rows, cols, int64_t{rows} * cols};
    };
    const auto floats = [&](int rows, int cols) {
      return static_cast<float*>(memory.Noise(memory.Rows(rows, cols, DType::kF32)).data);
    };
    qkv_weight_ = weight(1, hidden_ + 2 * kHeadDim, hidden_);
    output_ = weight(1, hidden_, hidden_);
    gate_ = weight(kExperts, hidden_ / 2, hidden_);
    up_ = weight(kExperts, hidden_ / 2, hidden_);
    down_ = weight(kExperts, hidden_, hidden_ / 2);
    router_ = floats(kExperts, hidden_);
    norm_ = floats(1, hidden_);
    rope_ = floats(1, kHeadDim);
    route_weights_ = floats(kTokens, kTopK);

    for (Matrix* matrix : {&residual_, &x_, &attended_, &delta_}) {
      *matrix = memory.Rows(kTokens, hidden_);
    }
    qkv_ = memory.Rows(kTokens, qkv_weight_.rows);
    logits_ = memory.Rows(kTokens, kExperts, DType::kF32);
    inner_ = memory.Rows(kTokens * kTopK, gate_.rows);
    expert_rows_ = memory.Rows(kTokens * kTopK, hidden_);
    for (Matrix* cache : {&k_, &v_}) *cache = memory.Noise(memory.Rows(kKeys + 1, kHeadDim));
    for (int32_t** array : {&expert_ids_, &sources_, &slot_rows_}) {
      *array = memory.Array<int32_t>(kTokens * kTopK);
    }
    offsets_ = memory.Array<int32_t>(kExperts + 1);

    // One sequence of two spans, and one that begins here.
    const std::vector<AttentionSequence> sequences = {{0, 1, kKeys, 0}, {1, 1, 1, 1}};
    const std::vector<int32_t> block_table = {0, kKeys};
    batch_ = {
        memory.Upload(sequences),
        kTokens,
        memory.Upload(block_table),
        kKeys,
        1,
        kKeys,
        device.PlanAttention({sequences, block_table, kKeys, hidden_ / kHeadDim, 1, kHeadDim})};
    positions_ = memory.Upload(std::vector<int32_t>(kTokens));
    cache_rows_ = memory.Upload(std::vector<int32_t>{kKeys - 1, kKeys});
  }

  const Matrix& residual() const { return residual_; }

  // Leaves the result of `layers` layers on `input` in the residual.
  void Run(const Matrix& input, int layers) {
    CopyRows(stream_, {.count = kTokens, .from = input, .to = residual_});
    RmsNorm(stream_, {residual_, norm_, hidden_, kEpsilon, false, x_});
    for (int layer = 0; layer < layers; ++layer) {
      Attend();
      MixExperts();
    }
  }

 private:
  static constexpr int kHeadDim = 64;
  static constexpr int kKeys = kKeySpan + 2;
  static constexpr int kExperts = 8;
  static constexpr int kTopK = 2;
  static constexpr float kEpsilon = 1e-6f;

  void Attend() {
    const Matrix q = qkv_.Cols(0, hidden_);
    ProjectQkv(stream_, {{.x = x_, .weight = qkv_weight_, .out = qkv_},
                         {.q = q,
                          .k = qkv_.Cols(hidden_, kHeadDim),
                          .v = qkv_.Cols(hidden_ + kHeadDim, kHeadDim),
                          .head_dim = kHeadDim,
                          .rotary_dim = kHeadDim,
                          .positions = positions_,
                          .table = rope_,
                          .k_cache = k_,
                          .v_cache = v_,
                          .cache_rows = cache_rows_}});
    Attention(stream_, {q, k_, v_, kHeadDim, /*scale=*/0.5f, batch_, attended_});
    MatMul(stream_, {.x = attended_, .weight = output_, .out = delta_});
    AddNorm(stream_, {residual_, delta_, {}, 1, norm_, kEpsilon, x_});
  }

  void MixExperts() {
    FusedRouter(stream_, {{x_, router_, logits_},
                          {.logits = logits_,
                           .rule = {Scoring::kSoftmax, kTopK, /*normalize=*/true},
                           .expert_ids = expert_ids_,
                           .weights = route_weights_},
                          {expert_ids_, kTokens, kTopK, kExperts, offsets_, sources_, slot_rows_}});
    GatedMatMul(stream_,
                {.x = x_, .gate = gate_, .up = up_, .groups = {offsets_, sources_}, .out = inner_});
    MatMul(stream_, {.x = inner_, .weight = down_, .groups = {offsets_}, .out = expert_rows_});
    const CombineArgs routed{expert_rows_, expert_ids_, route_weights_, slot_rows_, kTopK};
    AddNorm(stream_, {residual_, {}, routed, 1, norm_, kEpsilon, x_});
  }

  Stream& stream_;
  const int hidden_;
  Weight qkv_weight_, output_, gate_, up_, down_;
  float *router_, *norm_, *rope_, *route_weights_;
  Matrix residual_, x_, qkv_, attended_, delta_, logits_, inner_, expert_rows_, k_, v_;
  int32_t *expert_ids_, *sources_, *slot_rows_, *offsets_, *positions_, *cache_rows_;
  AttentionBatch batch_;
};

}  // namespace

absl::StatusOr<OverlapTrial> TryOverlap(Device& device, Stream& stream) {
  const int multiprocessors = stream.gpu().Info().multiprocessors;
  const int layers = std::max(multiprocessors / 16, 2);
  const int rounds = std::max(multiprocessors / 2, 2);
  TrialMemory memory(device, stream);
  TrialLayer layer(device, stream, memory, multiprocessors);
  const Matrix input = memory.Rows(TrialLayer::kTokens, layer.residual().cols);
  const Matrix expected = memory.Rows(input.rows, input.cols);
  const Matrix actual = memory.Rows(input.rows, input.cols);
  LS_RETURN_IF_ERROR(memory.status());

  const auto run_into = [&](const Matrix& result, bool overlaps) {
    return [&, result, overlaps] {
      stream.SetOverlap(overlaps);
      layer.Run(input, layers);
      CopyRows(stream, {.count = result.rows, .from = layer.residual(), .to = result});
      stream.SetOverlap(false);
    };
  };
  const auto plain = run_into(expected, false), overlapped = run_into(actual, true);
  memory.Noise(input);
  plain();
  const std::function<void()> graph = device.Record(overlapped);
  if (!graph) return absl::ResourceExhaustedError("there is no memory for a CUDA graph");

  // The overlapped run comes first, while the buffers hold the values of another input.
  for (int round = 0; round < rounds; ++round) {
    memory.Noise(input);
    round % 2 == 0 ? graph() : overlapped();
    plain();
    LS_ASSIGN_OR_RETURN(const bool same, memory.Equal(expected, actual));
    if (!same) return OverlapTrial{};
  }
  const OverlapTrial trial{true, stream.gpu().Benchmark(plain), stream.gpu().Benchmark(overlapped)};
  LS_RETURN_IF_ERROR(device.Synchronize());
  return trial;
}

}  // namespace lockstep::cuda
