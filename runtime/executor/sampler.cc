#include "runtime/executor/sampler.h"

#include <algorithm>
#include <numeric>

#include "runtime/executor/transfers.h"

namespace lockstep {
namespace {

constexpr size_t kPenaltiesAtOnce = 1 << 16;

}  // namespace

void Sampler::LayOutArrays(Arena& arena, int logit_rows, int samples, int tokens, int vocab_size) {
  LayOut(arena, logit_rows, rows_);
  LayOut(arena, logit_rows, targets_);
  LayOut(arena, logit_rows, temperatures_);
  LayOut(arena, logit_rows, sampling_);
  LayOut(arena, kPenaltiesAtOnce, penalties_);
  samples_ = arena.Array<int32_t>(samples + tokens);
  most_samples_ = samples;
  LayOut(arena, tokens, next_tokens_);
  fp32_logits_ = arena.Rows(logit_rows, vocab_size, DType::kF32);
  logprobs_ = arena.Array<float>(logit_rows);
  top_logprobs_ = arena.Array<float>(logit_rows * kMaxTopLogProbs);
  top_ids_ = arena.Array<int32_t>(logit_rows * kMaxTopLogProbs);
  ranks_ = arena.Array<int32_t>(logit_rows);
  kept_ = arena.Array<uint32_t>(logit_rows * KeptWords(vocab_size));
}

void Sampler::Run(const StepInput& input, StepResult& result) {
  result.kept.resize(input.return_kept ? input.processed.size() * KeptWords(fp32_logits_.cols) : 0);
  Sample(input.sampled, samples_, /*processed=*/false, result.sampled, {});
  Sample(input.processed, samples_ + input.sampled.size(), /*processed=*/true, result.processed,
         result.kept);
  Score(input.scored, result);
}

void Sampler::Draft(const SampledRows& rows, std::vector<int32_t>& token_ids) {
  token_ids.resize(rows.size());
  for (int first = 0; first < rows.size(); first += fp32_logits_.rows) {
    const int count = std::min(fp32_logits_.rows, rows.size() - first);
    const Matrix logits =
        decoder_.MtpLogits(ops_, Upload(device_, rows_, rows.rows, first, count), count);
    ops_.Sample({.logits = Penalized(logits, rows.penalties, first),
                 .rows = Upload(device_, sampling_, rows.sampling, first, count),
                 .token_ids = samples_ + first});
  }
  Download(device_, token_ids, 0, samples_, token_ids.size());
}

// The tokens that the host knows go behind the samples, so that one Feed takes both.
void Sampler::FindNextTokens(const StepInput& input) {
  const int tokens = input.tokens();
  if (tokens == 0) return;
  host_tokens_ = input.next_token_ids;
  host_tokens_.resize(tokens);
  device_.Upload(samples_ + most_samples_, host_tokens_.data(), tokens * sizeof(int32_t));

  std::iota(host_tokens_.begin(), host_tokens_.end(), most_samples_);
  int sample = 0;
  for (const SampledRows* rows : {&input.sampled, &input.processed}) {
    for (const int32_t row : rows->rows) host_tokens_[row] = sample++;
  }
  ops_.Feed({tokens, samples_, Upload(device_, next_tokens_, host_tokens_, 0, tokens)});
}

void Sampler::TraceLogits(Tracer& tracer) {
  tracer.Add("logits", fp32_logits_.rows, [&](std::span<const int32_t> rows) {
    device_.Upload(rows_.data, rows.data(), rows.size_bytes());
    return decoder_.Logits(ops_, rows_.data, static_cast<int>(rows.size()));
  });
}

template <typename Work>
void Sampler::ForEachLogits(const LogitRows& rows, LogProbResults& results, const Work& work) {
  results.logprobs.resize(rows.size());
  results.top = rows.top;
  results.top_ids.resize(rows.size() * rows.top);
  results.top_logprobs.resize(rows.size() * rows.top);
  results.ranks.resize(rows.ranked ? rows.size() : 0);
  for (int first = 0; first < rows.size(); first += fp32_logits_.rows) {
    const int count = std::min(fp32_logits_.rows, rows.size() - first);
    work(decoder_.Logits(ops_, Upload(device_, rows_, rows.rows, first, count), count), first);
  }
}

void Sampler::Sample(const SampledRows& rows, int32_t* samples, bool processed,
                     LogProbResults& results, std::span<uint32_t> kept) {
  const size_t words = KeptWords(fp32_logits_.cols);
  results.token_ids.resize(rows.size());
  ForEachLogits(rows, results, [&](const Matrix& logits, int first) {
    const Matrix penalized = Penalized(logits, rows.penalties, first);
    ops_.Sample({.logits = penalized,
                 .rows = Upload(device_, sampling_, rows.sampling, first, logits.rows),
                 .token_ids = samples + first,
                 .kept = processed ? kept_ : nullptr});
    Download(device_, results.token_ids, first, samples + first, logits.rows);
    if (!kept.empty()) {
      device_.Download(&kept[first * words], kept_, logits.rows * words * sizeof(uint32_t));
    }
    FindLogProbs(processed ? penalized : logits, samples + first, rows, first, results);
  });
}

void Sampler::Score(const ScoredRows& rows, StepResult& result) {
  const size_t width = fp32_logits_.cols;
  result.logits = std::vector<float>(rows.returned.size() * width);  // too large to keep
  size_t returned = 0;
  ForEachLogits(rows, result.scored, [&](const Matrix& logits, int first) {
    FindLogProbs(logits, Upload(device_, targets_, rows.targets, first, logits.rows), rows, first,
                 result.scored);
    host_returned_.assign(rows.returned.begin() + returned,
                          std::ranges::lower_bound(rows.returned, first + logits.rows));
    for (int32_t& row : host_returned_) row -= first;
    const int count = static_cast<int>(host_returned_.size());
    ops_.CopyRows({count, logits, Upload(device_, rows_, host_returned_, 0, count), fp32_logits_});
    Download(device_, result.logits, returned * width, static_cast<float*>(fp32_logits_.data),
             count * width);
    returned += count;
  });
}

// Works on a copy, because most log-probs are taken before penalties.
Matrix Sampler::Penalized(const Matrix& logits, const std::vector<Penalty>& penalties, int first) {
  host_penalties_.assign(
      std::ranges::lower_bound(penalties, first, {}, &Penalty::row),
      std::ranges::lower_bound(penalties, first + logits.rows, {}, &Penalty::row));
  if (host_penalties_.empty()) return logits;
  for (Penalty& penalty : host_penalties_) penalty.row -= first;
  const Matrix copy = fp32_logits_.Rows(0, logits.rows);
  ops_.CopyRows({.count = logits.rows, .from = logits, .to = copy});
  for (size_t at = 0; at < host_penalties_.size(); at += kPenaltiesAtOnce) {
    const size_t count = std::min(kPenaltiesAtOnce, host_penalties_.size() - at);
    ops_.Penalize(
        {copy, Upload(device_, penalties_, host_penalties_, at, count), static_cast<int>(count)});
  }
  return copy;
}

// Sampling and scoring both end here, which is why they agree.
void Sampler::FindLogProbs(const Matrix& logits, const int32_t* token_ids, const LogitRows& rows,
                           int first, LogProbResults& results) {
  const int count = logits.rows;
  ops_.LogProbs({.logits = logits,
                 .temperatures = Upload(device_, temperatures_, rows.temperatures, first, count),
                 .token_ids = token_ids,
                 .out = logprobs_,
                 .top = rows.top,
                 .top_ids = top_ids_,
                 .top_out = top_logprobs_,
                 .ranks = rows.ranked ? ranks_ : nullptr});
  if (rows.ranked) Download(device_, results.ranks, first, ranks_, count);
  Download(device_, results.logprobs, first, logprobs_, count);
  Download(device_, results.top_ids, first * rows.top, top_ids_, count * rows.top);
  Download(device_, results.top_logprobs, first * rows.top, top_logprobs_, count * rows.top);
}

}  // namespace lockstep
