#include "runtime/executor/graph_padding.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

// Gives an empty step a sequence of one token, in each group's spare row.
void AddStandIn(StepInput& input, const CacheSpec& cache, const SchedulingLimits& limits) {
  Batch& batch = input.batch;
  input.overlapped = false;
  ForEachArray([](Per per, auto& array) { array.resize(per == Per::kCopy ? 0 : 1); }, batch);
  batch.sequences[0] = {.num_queries = 1, .num_keys = 1};
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    batch.groups[i].slots[0] = batch.groups[i].block_table[0] = cache.groups[i].SpareRow(limits);
  }
}

// Fills a decode step up with copies of its shortest sequence. They write what it writes and choose
// the experts that it does, so they read no weight that the step would not.
void Pad(Batch& batch, int rows, const SchedulingLimits& limits) {
  const AttentionSequence shortest =
      std::ranges::min(batch.sequences, {}, &AttentionSequence::num_keys);
  const auto repeat = [&](Per per, auto& array) {
    if (per == Per::kToken) array.push_back(array[shortest.first_query]);
    for (int i = 0; per == Per::kBlock && i < limits.BlocksFor(shortest.num_keys); ++i) {
      array.push_back(array[shortest.first_block + i]);
    }
  };
  while (batch.tokens() < rows) {
    const auto first_block = static_cast<int32_t>(batch.groups[0].block_table.size());
    batch.sequences.push_back({batch.tokens(), 1, shortest.num_keys, first_block});
    ForEachArray(repeat, batch);
  }
}

}  // namespace

// Four sizes of graph to each doubling: 28 serve up to 256 rows.
int GraphRows(int rows, const SchedulingLimits& limits) {
  const int unit = std::max<int>(std::bit_floor<unsigned>(rows) / 4, 1);
  return std::min({(rows + unit - 1) / unit * unit, limits.max_sequences, limits.max_tokens});
}

void PadForGraphs(std::span<Step* const> steps, const CacheSpec& cache,
                  const SchedulingLimits& limits) {
  int most = 0;
  for (const Step* step : steps) {
    const Batch& batch = step->input.batch;
    bool copies = false;
    ForEachArray([&](Per per, const auto& array) { copies |= per == Per::kCopy && !array.empty(); },
                 batch);
    if (copies || batch.tokens() != std::ssize(batch.sequences)) return;
    if (!step->input.traced.empty()) return;
    most = std::max(most, batch.tokens());
  }
  const int rows = GraphRows(most, limits);
  for (Step* step : steps) {
    StepInput& input = step->input;
    input.as_graph = true;
    input.padding = rows - input.tokens();
    if (input.tokens() == 0) AddStandIn(input, cache, limits);
    Pad(input.batch, rows, limits);
  }
}

}  // namespace lockstep
