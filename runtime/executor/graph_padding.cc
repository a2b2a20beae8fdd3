#include "runtime/executor/graph_padding.h"

#include <algorithm>
#include <bit>

#include "runtime/cache/stand_in.h"

namespace lockstep {
namespace {

// Fills a decode step up with copies of its shortest sequence. They write what it writes and choose
// the experts that it does, so they read no weight that the step would not.
void Repeat(Batch& batch, int rows, const SchedulingLimits& limits) {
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
    if (copies || batch.waves() > 1 || batch.tokens() != std::ssize(batch.sequences)) return;
    if (!step->input.traced.empty()) return;
    most = std::max(most, batch.tokens());
  }
  const int rows = GraphRows(most, limits);
  for (Step* step : steps) {
    StepInput& input = step->input;
    input.as_graph = true;
    input.padding = rows - input.tokens();
    input.overlapped &= input.tokens() > 0;
    // A copy of a sequence would race it for its recurrent state, which is updated in place.
    if (input.tokens() > 0 && cache.StateBytes() == 0) Repeat(input.batch, rows, limits);
    while (input.tokens() < rows) AppendStandIn(cache, limits, input.batch);
  }
}

}  // namespace lockstep
