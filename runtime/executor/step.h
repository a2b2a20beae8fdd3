// One step as flat host arrays: what the runner is to compute, and what it found.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"

namespace lockstep {

// Rows of the batch whose logits are wanted.
struct LogitRows {
  std::vector<int32_t> rows;
  std::vector<float> temperatures;  // of their log-probs
  int top = 0;                      // the most top_logprobs that any of them wants
  bool ranked = false;              // whether any of them wants its token's rank
  // Given for scored rows. For drawn rows the runner fills it in.
  std::vector<int32_t> token_ids;

  // Results.
  std::vector<float> logprobs;
  std::vector<int32_t> top_ids;  // [rows, top], as is the next
  std::vector<float> top_logprobs;
  std::vector<int32_t> ranks;

  int size() const { return static_cast<int>(rows.size()); }
  // Appends the first `count` of a row's likeliest tokens.
  void AppendTop(int row, int count, std::vector<int32_t>& ids, std::vector<float>& values) const {
    const int64_t first = int64_t{row} * top;
    ids.insert(ids.end(), top_ids.begin() + first, top_ids.begin() + first + count);
    values.insert(values.end(), top_logprobs.begin() + first, top_logprobs.begin() + first + count);
  }
  void ClearRows() {
    rows.clear();
    temperatures.clear();
    top = 0;
    ranked = false;
    token_ids.clear();
  }
};

struct DrawnRows : LogitRows {
  std::vector<SamplingRow> sampling;
  std::vector<Penalty> penalties;  // in order of row

  void Clear() {
    ClearRows();
    sampling.clear();
    penalties.clear();
  }
};

struct Step {
  // By row of the batch.
  std::vector<int32_t> token_ids;
  std::vector<int32_t> positions;
  std::vector<int32_t> cache_rows;
  // The step before is still running, and `token_ids` holds places among its draws: the sampled
  // rows, and then the processed ones.
  bool ahead = false;
  bool as_graph = false;
  int padding = 0;                   // rows at the end that only fill a graph
  std::vector<int32_t> rank_tokens;  // of each rank's step beside this one

  std::vector<AttentionSequence> sequences;
  std::vector<int32_t> block_table;
  std::vector<int32_t> copy_from, copy_to;  // rows of the KV cache
  // `cache_rows` and `block_table` for the window pool, if there is one.
  std::vector<int32_t> window_rows, window_block_table;

  DrawnRows sampled;    // Their log-probs are taken before penalties and truncation,
  DrawnRows processed;  // and these after.
  bool return_kept = false;
  std::vector<uint32_t> kept;  // result, if so: SampleArgs::kept for the processed rows
  LogitRows scored;

  std::vector<int32_t> routes;  // result: [MoE layers, rows of the batch, top_k]
  // Which scored rows' logits are wanted, in ascending order.
  std::vector<int32_t> returned;
  std::vector<float> logits;  // result: [returned rows, vocabulary]
  Fence finished = 0;

  int tokens() const { return static_cast<int>(token_ids.size()); }

  // Keeps the arrays' memory.
  void Clear() {
    token_ids.clear();
    positions.clear();
    cache_rows.clear();
    ahead = as_graph = return_kept = false;
    padding = 0;
    rank_tokens.clear();
    sequences.clear();
    block_table.clear();
    copy_from.clear();
    copy_to.clear();
    window_rows.clear();
    window_block_table.clear();
    sampled.Clear();
    processed.Clear();
    scored.ClearRows();
    returned.clear();
  }
};

}  // namespace lockstep
