// One step as flat host arrays: what the runner is to compute, and what it found.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "kernels/device.h"
#include "runtime/cache/batch.h"
#include "runtime/models/layers/traced_value.h"

namespace lockstep {

inline constexpr int kMaxTopLogProbs = 128;

// Rows of the batch whose logits are wanted.
struct LogitRows {
  std::vector<int32_t> rows;
  std::vector<float> temperatures;  // of their log-probs
  int top = 0;                      // the most top_logprobs that any of them wants
  bool ranked = false;              // whether any of them wants its token's rank

  int size() const { return static_cast<int>(rows.size()); }
  static void Fields(auto& self, const auto& visit) {
    visit(self.rows, self.temperatures, self.top, self.ranked);
  }
};

struct SampledRows : LogitRows {
  std::vector<SamplingRow> sampling;
  std::vector<Penalty> penalties;  // in order of row

  static void Fields(auto& self, const auto& visit) {
    LogitRows::Fields(self, visit);
    visit(self.sampling, self.penalties);
  }
};

struct ScoredRows : LogitRows {
  std::vector<int32_t> targets;
  std::vector<int32_t> returned;  // which of the rows' logits are wanted, in ascending order

  static void Fields(auto& self, const auto& visit) {
    LogitRows::Fields(self, visit);
    visit(self.targets, self.returned);
  }
};

struct StepInput {
  enum class Kind : uint8_t {
    kModel,          // runs the batch through the model, and then through any MTP head
    kFirstDrafts,    // has no batch, and samples from rows of that head's last output
    kFurtherDrafts,  // runs the batch through the head alone, and samples from that
  };

  Kind kind = Kind::kModel;
  Batch batch;
  // If so, the step before may still be running, and the batch's `token_ids` are places among its
  // samples: those of the sampled rows, and then of the processed ones.
  bool fed = false;
  bool as_graph = false;
  int graph_tokens = 0;               // the most of one sequence that the graph's recurrences take
  int padding = 0;                    // rows at the end that only fill a graph
  std::vector<int32_t> group_tokens;  // of each tensor-parallel group's step beside this one

  SampledRows sampled;    // Their log-probs are taken before penalties and truncation,
  SampledRows processed;  // and these after.
  bool return_kept = false;
  ScoredRows scored;
  std::vector<int32_t> traced;  // rows of the batch; a step that has some is not a graph

  // For an MTP head: the token after each of the leading rows. That of a sampled row is its sample.
  std::vector<int32_t> next_token_ids;
  // With kFurtherDrafts, the row of the head's last output that each token takes.
  std::vector<int32_t> mtp_rows;

  int tokens() const { return batch.tokens(); }
  static void Fields(auto& self, const auto& visit) {
    visit(self.kind, self.batch, self.fed, self.as_graph, self.graph_tokens, self.padding,
          self.group_tokens, self.sampled, self.processed, self.return_kept, self.scored,
          self.traced, self.next_token_ids, self.mtp_rows);
  }

  // Keeps the arrays' memory.
  void Clear() { ClearFields(*this); }

 private:
  template <typename T>
  static void ClearFields(T& fields) {
    T::Fields(fields, [](auto&... each) { (ClearField(each), ...); });
  }
  static void ClearField(Batch& field) { field.Clear(); }
  template <typename T>
  static void ClearField(T& field) {
    if constexpr (std::is_scalar_v<T>) {
      field = {};
    } else if constexpr (requires { field.clear(); }) {
      field.clear();
    } else {
      ClearFields(field);
    }
  }
};

// For each of some LogitRows.
struct LogProbResults {
  std::vector<int32_t> token_ids;  // if they were sampled
  std::vector<float> logprobs;
  int top = 0;
  std::vector<int32_t> top_ids;  // [rows, top], as is the next
  std::vector<float> top_logprobs;
  std::vector<int32_t> ranks;

  // Appends the first `count` of a row's likeliest tokens.
  void AppendTop(int row, int count, std::vector<int32_t>& ids, std::vector<float>& values) const {
    const int64_t first = int64_t{row} * top;
    ids.insert(ids.end(), top_ids.begin() + first, top_ids.begin() + first + count);
    values.insert(values.end(), top_logprobs.begin() + first, top_logprobs.begin() + first + count);
  }
  static void Fields(auto& self, const auto& visit) {
    visit(self.token_ids, self.logprobs, self.top, self.top_ids, self.top_logprobs, self.ranks);
  }
};

struct StepResult {
  LogProbResults sampled, processed, scored;
  std::vector<uint32_t> kept;      // SampleArgs::kept for the processed rows, if it is wanted
  std::vector<int32_t> routes;     // [MoE layers, rows of the batch, top_k]
  std::vector<float> logits;       // [returned rows, vocabulary]
  std::vector<TracedValue> trace;  // of the traced rows

  static void Fields(auto& self, const auto& visit) {
    visit(self.sampled, self.processed, self.scored, self.kept, self.routes, self.logits,
          self.trace);
  }
};

struct Step {
  StepInput input;
  StepResult result;
  Fence finished = 0;  // after which the result is whole
};

}  // namespace lockstep
