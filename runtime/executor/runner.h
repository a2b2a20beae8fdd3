#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "runtime/executor/step.h"
#include "runtime/models/decoder.h"

namespace lockstep {

// Runs steps on the device: it uploads one, issues all its ops, and later waits for the results.
class Runner {
 public:
  // Enough rows that the head's GEMM is efficient, and few enough that their logits stay small.
  static constexpr int kLogitRows = 256;

  struct Limits {
    int max_sequences = 0;
    int max_tokens = 0;
    int max_positions = 0;
    int block_size = 0;
  };

  // The three references must outlive the runner. `exchange` is null if all experts are here.
  static absl::StatusOr<std::unique_ptr<Runner>> Make(Backend& backend, const ModelConfig& config,
                                                      const Weights& weights, Precision precision,
                                                      const Limits& limits,
                                                      std::unique_ptr<ExpertExchange> exchange);

  // Steps run in the order in which they start, always with the same cache.
  void Start(Step& step, const KvCache& cache);
  // Fills in the step's results. Only a fault of the device fails it.
  absl::Status Finish(const Step& step) {
    return fault_.ok() ? backend_.device().Await(step.finished) : fault_;
  }

 private:
  // A device array that host arrays are copied into.
  template <typename T>
  struct Input {
    T* data = nullptr;
    size_t capacity = 0;

    void LayOut(Arena& arena, size_t count) { data = arena.Array<T>(capacity = count); }
  };

  Runner(Backend& backend, const ModelConfig& config, const Limits& limits, int logit_batch)
      : backend_(backend), config_(config), limits_(limits), logit_batch_(logit_batch) {}

  template <typename T>
  T* Put(const Input<T>& input, const std::vector<T>& host, size_t first, size_t count);
  template <typename T>
  T* Put(const Input<T>& input, const std::vector<T>& host) {
    return Put(input, host, 0, host.size());
  }

  template <typename T>
  void Get(std::vector<T>& host, size_t first, const T* device, size_t count);

  void RunLayers(Step& step, const KvCache& cache);
  TokenBatch UploadBatch(const Step& step);
  // Sizes the rows' results, and calls `work(logits, first)` for each logit_batch of them.
  template <typename Work>
  void ForEachLogitBatch(LogitRows& rows, const Work& work);
  // If `processed`, log-probs are taken after penalties and truncation. `kept` gets the kept sets,
  // unless it is empty.
  void Draw(DrawnRows& rows, int32_t* drawn, bool processed, std::span<uint32_t> kept);
  void Score(Step& step);
  Matrix Penalized(const Matrix& logits, const std::vector<Penalty>& penalties, int first);
  void FindLogProbs(const Matrix& logits, const int32_t* token_ids, LogitRows& rows, int first);

  Backend& backend_;
  const ModelConfig& config_;
  const Limits limits_;
  const int logit_batch_;  // logits are made this many rows at a time
  std::unique_ptr<ExpertExchange> exchange_;
  std::unique_ptr<ForwardPass> pass_;

  Arena memory_;
  Input<int32_t> token_ids_, positions_, cache_rows_, block_table_, copy_from_, copy_to_;
  Input<int32_t> first_blocks_, window_rows_, window_block_table_;  // as the model needs them
  Input<AttentionSequence> sequences_;
  Input<int32_t> logit_rows_, targets_;
  Input<float> temperatures_;
  Input<SamplingRow> sampling_;
  Input<Penalty> penalties_;
  Matrix wide_logits_;
  float *logprobs_ = nullptr, *top_logprobs_ = nullptr;
  int32_t *drawn_ = nullptr, *top_ids_ = nullptr, *ranks_ = nullptr;
  uint32_t* kept_ = nullptr;
  absl::Status fault_;
  std::vector<Penalty> batch_penalties_;
  std::vector<int32_t> batch_returned_, host_first_blocks_;
  std::map<int, std::function<void()>> graphs_;  // the layers of a decode step, by its rows
};

}  // namespace lockstep
