// What follows the layers in a step: logits, penalties, samples and log-probs.
#pragma once

#include <span>
#include <vector>

#include "runtime/executor/step.h"
#include "runtime/models/decoder.h"

namespace lockstep {

class Sampler {
 public:
  // The references must outlive it.
  Sampler(Ops& ops, Device& device, const Decoder& decoder)
      : ops_(ops), device_(device), decoder_(decoder) {}

  // Logits are made `logit_rows` at a time.
  // A step has up to `samples` samples. `tokens` is 0 unless FindNextTokens is to be called.
  void LayOutArrays(Arena& arena, int logit_rows, int samples, int tokens, int vocab_size);

  // For the batch that the decoder ran last. The result is filled once the device has finished.
  void Run(const StepInput& input, StepResult& result);
  // The same from the MTP head's last output, and without log-probs.
  void Draft(const SampledRows& rows, std::vector<int32_t>& token_ids);
  // Adds the logits of the tracer's rows of that batch.
  void TraceLogits(Tracer& tracer);

  // The last step's samples on the device, in the order that StepInput::fed describes.
  const int32_t* samples() const { return samples_; }

  // After Run, leaves the token that follows each row of the step in `next_tokens`, on the device.
  void FindNextTokens(const StepInput& input);
  const int32_t* next_tokens() const { return next_tokens_.data; }

 private:
  // Sizes the results, and calls `work(logits, first)` for each batch of the rows.
  template <typename Work>
  void ForEachLogits(const LogitRows& rows, LogProbResults& results, const Work& work);
  // If `processed`, log-probs are taken after penalties and truncation. `kept` gets the kept sets,
  // unless it is empty.
  void Sample(const SampledRows& rows, int32_t* samples, bool processed, LogProbResults& results,
              std::span<uint32_t> kept);
  void Score(const ScoredRows& rows, StepResult& result);
  Matrix Penalized(const Matrix& logits, const std::vector<Penalty>& penalties, int first);
  void FindLogProbs(const Matrix& logits, const int32_t* token_ids, const LogitRows& rows,
                    int first, LogProbResults& results);

  Ops& ops_;
  Device& device_;
  const Decoder& decoder_;

  DeviceArray<int32_t> rows_, targets_;
  DeviceArray<float> temperatures_;
  DeviceArray<SamplingRow> sampling_;
  DeviceArray<Penalty> penalties_;
  DeviceArray<int32_t> next_tokens_;
  int most_samples_ = 0;
  Matrix fp32_logits_;
  float *logprobs_ = nullptr, *top_logprobs_ = nullptr;
  int32_t *samples_ = nullptr, *top_ids_ = nullptr, *ranks_ = nullptr;
  uint32_t* kept_ = nullptr;
  std::vector<Penalty> host_penalties_;
  std::vector<int32_t> host_returned_, host_tokens_;
};

}  // namespace lockstep
