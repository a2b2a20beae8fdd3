#include "runtime/executor/graph_padding.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/cache/stand_in.h"

namespace lockstep {
namespace {

// Gives attention a sequence for each token of those that have no more than `longest`.
void SplitShortSequences(Batch& batch, int longest) {
  if (batch.tokens() == std::ssize(batch.sequences)) return;
  for (const AttentionSequence& whole : std::exchange(batch.sequences, {})) {
    const int piece = whole.num_queries <= longest ? 1 : whole.num_queries;
    for (int done = piece; done <= whole.num_queries; done += piece) {
      batch.sequences.push_back({whole.first_query + done - piece, piece,
                                 whole.num_keys - whole.num_queries + done, whole.first_block});
    }
  }
}

bool OnlyDecodes(const StepInput& input) {
  const Batch& batch = input.batch;
  bool copies = false;
  ForEachArray([&](Per per, const auto& array) { copies |= per == Per::kCopy && !array.empty(); },
               batch);
  return !copies && batch.waves() == 1 && batch.tokens() == std::ssize(batch.sequences) &&
         input.traced.empty() && input.kind != StepInput::Kind::kFirstDrafts;
}

// Fills a decode step up with copies of its shortest sequence. They write what it writes and choose
// the experts that it does, so they read no weight that the step would not.
void Repeat(Batch& batch, int rows) {
  const AttentionSequence shortest =
      std::ranges::min(batch.sequences, {}, &AttentionSequence::num_keys);
  const auto repeat = [&](Per per, auto& array) {
    if (per == Per::kToken) array.push_back(array[shortest.first_query]);
  };
  while (batch.tokens() < rows) {
    batch.sequences.push_back({batch.tokens(), 1, shortest.num_keys, shortest.first_block});
    ForEachArray(repeat, batch);
  }
}

void Pad(StepInput& input, int rows, const ModelInfo& model) {
  Batch& batch = input.batch;
  input.padding = rows - input.tokens();
  input.fed &= input.tokens() > 0;
  // A copy of a sequence would race it for its recurrent state, which is updated in place. In an
  // MTP head it would write other keys, since it has no sample to follow it.
  if (input.tokens() > 0 && model.cache.StateBytes() == 0 && !model.spec.mtp) Repeat(batch, rows);
  while (input.tokens() < rows) AppendStandIn(model.cache, model.scheduling, batch);
  for (Batch::Group& group : batch.groups) {
    if (!group.recurrences.empty()) group.recurrences.resize(rows, {rows, 0});
  }
  if (input.kind == StepInput::Kind::kFurtherDrafts) input.mtp_rows.resize(rows);
}

}  // namespace

// Four sizes of graph to each doubling: 28 serve up to 256 rows.
int GraphRows(int rows, const SchedulingLimits& limits) {
  const int unit = std::max<int>(std::bit_floor<unsigned>(rows) / 4, 1);
  return std::min((rows + unit - 1) / unit * unit, limits.MostDecodeRows());
}

void PadForGraphs(std::span<Step* const> steps, const ModelInfo& model) {
  const int longest = 1 + model.scheduling.max_drafts;
  int most = 0, graph_tokens = 1;
  bool only_decode = true;
  for (Step* step : steps) {
    StepInput& input = step->input;
    if (input.traced.empty()) SplitShortSequences(input.batch, longest);
    only_decode &= OnlyDecodes(input);
    most = std::max(most, input.tokens());
    if (input.batch.max_recurrent_tokens() > 1) graph_tokens = longest;
  }
  if (!only_decode) return;
  for (Step* step : steps) {
    step->input.as_graph = true;
    step->input.graph_tokens = graph_tokens;
    Pad(step->input, GraphRows(most, model.scheduling), model);
  }
}

}  // namespace lockstep
