#include "runtime/executor/graph_padding.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

// Gives an empty step a sequence of one token, in the cache's row after the pool.
void AddStandIn(Step& step, const Scheduler::Limits& limits) {
  step.ahead = false;
  step.token_ids = step.positions = {0};
  step.cache_rows = step.block_table = {limits.blocks * limits.block_size};
  if (limits.lookback > 0) {
    step.window_rows = step.window_block_table = {
        static_cast<int32_t>(limits.window_blocks() * limits.block_size)};
  }
  step.sequences = {{.num_queries = 1, .num_keys = 1}};
}

// Fills a decode step up with copies of its shortest sequence. They write what it writes and choose
// the experts that it does, so they read no weight that the step would not.
void Pad(Step& step, int rows, int block_size) {
  const AttentionSequence shortest =
      std::ranges::min(step.sequences, {}, &AttentionSequence::num_keys);
  while (step.tokens() < rows) {
    step.sequences.push_back(
        {step.tokens(), 1, shortest.num_keys, static_cast<int32_t>(step.block_table.size())});
    for (std::vector<int32_t>* by_block : {&step.block_table, &step.window_block_table}) {
      for (int block = 0; !by_block->empty() && block * block_size < shortest.num_keys; ++block) {
        by_block->push_back((*by_block)[shortest.first_block + block]);
      }
    }
    for (std::vector<int32_t>* by_row :
         {&step.token_ids, &step.positions, &step.cache_rows, &step.window_rows}) {
      if (!by_row->empty()) by_row->push_back((*by_row)[shortest.first_query]);
    }
  }
}

}  // namespace

// Four sizes of graph to each doubling: 28 serve up to 256 rows.
int GraphRows(int rows, const Scheduler::Limits& limits) {
  const int unit = std::max<int>(std::bit_floor<unsigned>(rows) / 4, 1);
  return std::min({(rows + unit - 1) / unit * unit, limits.max_sequences, limits.max_tokens});
}

void PadForGraphs(std::span<Step* const> steps, const Scheduler::Limits& limits) {
  int most = 0;
  for (const Step* step : steps) {
    if (step->tokens() != std::ssize(step->sequences) || !step->copy_to.empty()) return;
    most = std::max(most, step->tokens());
  }
  const int rows = GraphRows(most, limits);
  for (Step* step : steps) {
    step->as_graph = true;
    step->padding = rows - step->tokens();
    if (step->tokens() == 0) AddStandIn(*step, limits);
    Pad(*step, rows, limits.block_size);
  }
}

}  // namespace lockstep
