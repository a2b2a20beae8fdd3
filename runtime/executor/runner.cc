#include "runtime/executor/runner.h"

#include <algorithm>

#include "base/check.h"
#include "runtime/engine/request.h"
#include "runtime/engine/scheduler.h"

namespace lockstep {
namespace {

constexpr size_t kPenaltiesAtOnce = 1 << 16;

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> Runner::Make(Backend& backend, const ModelConfig& config,
                                                     const Weights& weights, Precision precision,
                                                     const Limits& limits,
                                                     std::unique_ptr<ExpertExchange> exchange) {
  const int logit_batch = std::min(limits.max_tokens, kLogitRows);
  const size_t sequences = std::min(limits.max_sequences, limits.max_tokens);
  std::unique_ptr<Runner> runner(new Runner(backend, config, limits, logit_batch));
  Runner& r = *runner;
  r.exchange_ = std::move(exchange);
  LS_ASSIGN_OR_RETURN(
      r.pass_,
      ForwardPass::Make(backend, config, weights, precision,
                        {limits.max_tokens, logit_batch, limits.max_positions}, r.exchange_.get()));
  const auto lay_out = [&](Arena& arena) {
    r.token_ids_.LayOut(arena, limits.max_tokens);
    r.positions_.LayOut(arena, limits.max_tokens);
    r.cache_rows_.LayOut(arena, limits.max_tokens);
    r.sequences_.LayOut(arena, sequences);
    r.block_table_.LayOut(arena, sequences * (limits.max_positions / limits.block_size + 1));
    r.first_blocks_.LayOut(arena, config.mechanism != Mechanism::kGrouped ? limits.max_tokens : 0);
    if (config.lookback() > 0) {
      r.window_rows_.LayOut(arena, r.cache_rows_.capacity);
      r.window_block_table_.LayOut(arena, r.block_table_.capacity);
    }
    r.copy_from_.LayOut(arena, Scheduler::kMaxCopiedRows);
    r.copy_to_.LayOut(arena, Scheduler::kMaxCopiedRows);
    r.logit_rows_.LayOut(arena, logit_batch);
    r.targets_.LayOut(arena, logit_batch);
    r.drawn_ = arena.Array<int32_t>(sequences);
    r.temperatures_.LayOut(arena, logit_batch);
    r.sampling_.LayOut(arena, logit_batch);
    r.penalties_.LayOut(arena, kPenaltiesAtOnce);
    r.wide_logits_ = arena.Rows(logit_batch, config.vocab_size, DType::kF32);
    r.logprobs_ = arena.Array<float>(logit_batch);
    r.top_logprobs_ = arena.Array<float>(logit_batch * kMaxTopLogProbs);
    r.top_ids_ = arena.Array<int32_t>(logit_batch * kMaxTopLogProbs);
    r.ranks_ = arena.Array<int32_t>(logit_batch);
    r.kept_ = arena.Array<uint32_t>(logit_batch * KeptWords(config.vocab_size));
  };
  LS_ASSIGN_OR_RETURN(
      r.memory_, Arena::Make(backend.device(), "a step's inputs (see --max-num-seqs)", lay_out));
  return runner;
}

template <typename T>
T* Runner::Put(const Input<T>& input, const std::vector<T>& host, size_t first, size_t count) {
  LS_CHECK(count <= input.capacity);
  backend_.device().Upload(input.data, host.data() + first, count * sizeof(T));
  return input.data;
}

template <typename T>
void Runner::Get(std::vector<T>& host, size_t first, const T* device, size_t count) {
  backend_.device().Download(host.data() + first, device, count * sizeof(T));
}

void Runner::Start(Step& step, const KvCache& cache) {
  RunLayers(step, cache);
  step.routes.resize(static_cast<size_t>(step.tokens()) * config_.routes_per_token());
  Get(step.routes, 0, pass_->routes(), step.routes.size());
  step.kept.resize(step.return_kept ? step.processed.size() * KeptWords(config_.vocab_size) : 0);
  Draw(step.sampled, drawn_, /*processed=*/false, {});
  Draw(step.processed, drawn_ + step.sampled.size(), /*processed=*/true, step.kept);
  Score(step);
  step.finished = backend_.device().Mark();
}

// What follows the layers varies with the requests, and is issued while their graph runs.
void Runner::RunLayers(Step& step, const KvCache& cache) {
  if (exchange_ != nullptr) {
    exchange_->Begin(step.rank_tokens, step.as_graph, step.padding == step.tokens());
  }
  TokenBatch batch = UploadBatch(step);
  if (step.ahead) backend_.ops().Feed({batch.tokens, drawn_, token_ids_.data});
  if (!step.as_graph) return pass_->Run(batch, cache);

  std::function<void()>& graph = graphs_[batch.tokens];
  if (graph) return graph();
  // The first such step runs plainly, which loads its kernels and hides the recording.
  batch.attention.max_keys = limits_.max_positions;
  pass_->Run(batch, cache);
  const std::function<void()> ops = [this, batch, &cache] { pass_->Run(batch, cache); };
  graph = backend_.device().Record(ops);
  if (graph) return;
  // A trainer on this card may have left no room. NCCL lets no rank go on without a graph by
  // itself.
  graph = ops;
  if (exchange_ != nullptr) {
    fault_ = absl::ResourceExhaustedError("there is no memory for a CUDA graph");
  }
}

TokenBatch Runner::UploadBatch(const Step& step) {
  AttentionBatch attention{.sequences = Put(sequences_, step.sequences),
                           .num_sequences = static_cast<int>(step.sequences.size()),
                           .block_table = Put(block_table_, step.block_table),
                           .block_size = limits_.block_size};
  if (config_.mechanism == Mechanism::kGrouped) {
    attention.plan = backend_.device().PlanAttention(
        {step.sequences, step.block_table, limits_.block_size, config_.heads, config_.kv_heads});
  }
  host_first_blocks_.clear();
  for (const AttentionSequence& sequence : step.sequences) {
    if (first_blocks_.capacity > 0) {
      host_first_blocks_.insert(host_first_blocks_.end(), sequence.num_queries,
                                sequence.first_block);
    }
    attention.max_queries = std::max(attention.max_queries, sequence.num_queries);
    attention.max_keys = std::max(attention.max_keys, sequence.num_keys);
  }
  return {.tokens = step.tokens(),
          .token_ids = Put(token_ids_, step.token_ids),
          .positions = Put(positions_, step.positions),
          .cache_rows = Put(cache_rows_, step.cache_rows),
          .attention = attention,
          .copies = static_cast<int>(step.copy_to.size()),
          .copy_from = Put(copy_from_, step.copy_from),
          .copy_to = Put(copy_to_, step.copy_to),
          .first_blocks = Put(first_blocks_, host_first_blocks_),
          .window_rows = Put(window_rows_, step.window_rows),
          .window_block_table = Put(window_block_table_, step.window_block_table)};
}

template <typename Work>
void Runner::ForEachLogitBatch(LogitRows& rows, const Work& work) {
  rows.token_ids.resize(rows.size());
  rows.logprobs.resize(rows.size());
  rows.top_ids.resize(rows.size() * rows.top);
  rows.top_logprobs.resize(rows.size() * rows.top);
  rows.ranks.resize(rows.ranked ? rows.size() : 0);
  for (int first = 0; first < rows.size(); first += logit_batch_) {
    const int count = std::min(logit_batch_, rows.size() - first);
    work(pass_->Logits(Put(logit_rows_, rows.rows, first, count), count), first);
  }
}

void Runner::Draw(DrawnRows& rows, int32_t* drawn, bool processed, std::span<uint32_t> kept) {
  const size_t words = KeptWords(wide_logits_.cols);
  ForEachLogitBatch(rows, [&](const Matrix& logits, int first) {
    const Matrix penalized = Penalized(logits, rows.penalties, first);
    backend_.ops().Sample({.logits = penalized,
                           .rows = Put(sampling_, rows.sampling, first, logits.rows),
                           .token_ids = drawn + first,
                           .kept = processed ? kept_ : nullptr});
    Get(rows.token_ids, first, drawn + first, logits.rows);
    if (!kept.empty()) {
      backend_.device().Download(&kept[first * words], kept_,
                                 logits.rows * words * sizeof(uint32_t));
    }
    FindLogProbs(processed ? penalized : logits, drawn + first, rows, first);
  });
}

void Runner::Score(Step& step) {
  const size_t width = wide_logits_.cols;
  step.logits = std::vector<float>(step.returned.size() * width);  // too large to keep
  size_t returned = 0;
  ForEachLogitBatch(step.scored, [&](const Matrix& logits, int first) {
    FindLogProbs(logits, Put(targets_, step.scored.token_ids, first, logits.rows), step.scored,
                 first);

    batch_returned_.assign(step.returned.begin() + returned,
                           std::ranges::lower_bound(step.returned, first + logits.rows));
    for (int32_t& row : batch_returned_) row -= first;
    const int count = static_cast<int>(batch_returned_.size());
    backend_.ops().CopyRows({count, logits, Put(logit_rows_, batch_returned_), wide_logits_});
    Get(step.logits, returned * width, static_cast<float*>(wide_logits_.data), count * width);
    returned += count;
  });
}

// Works on a copy, because most log-probs are taken before penalties.
Matrix Runner::Penalized(const Matrix& logits, const std::vector<Penalty>& penalties, int first) {
  batch_penalties_.assign(
      std::ranges::lower_bound(penalties, first, {}, &Penalty::row),
      std::ranges::lower_bound(penalties, first + logits.rows, {}, &Penalty::row));
  if (batch_penalties_.empty()) return logits;
  for (Penalty& penalty : batch_penalties_) penalty.row -= first;

  const Matrix wide = wide_logits_.Rows(0, logits.rows);
  backend_.ops().CopyRows({.count = logits.rows, .from = logits, .to = wide});
  for (size_t at = 0; at < batch_penalties_.size(); at += kPenaltiesAtOnce) {
    const size_t count = std::min(kPenaltiesAtOnce, batch_penalties_.size() - at);
    backend_.ops().Penalize(
        {wide, Put(penalties_, batch_penalties_, at, count), static_cast<int>(count)});
  }
  return wide;
}

// Sampling and scoring both end here, which is why they agree.
void Runner::FindLogProbs(const Matrix& logits, const int32_t* token_ids, LogitRows& rows,
                          int first) {
  backend_.ops().LogProbs(
      {.logits = logits,
       .temperatures = Put(temperatures_, rows.temperatures, first, logits.rows),
       .token_ids = token_ids,
       .out = logprobs_,
       .top = rows.top,
       .top_ids = top_ids_,
       .top_out = top_logprobs_,
       .ranks = rows.ranked ? ranks_ : nullptr});
  if (rows.ranked) Get(rows.ranks, first, ranks_, logits.rows);
  Get(rows.logprobs, first, logprobs_, logits.rows);
  Get(rows.top_ids, first * rows.top, top_ids_, logits.rows * rows.top);
  Get(rows.top_logprobs, first * rows.top, top_logprobs_, logits.rows * rows.top);
}

}  // namespace lockstep
