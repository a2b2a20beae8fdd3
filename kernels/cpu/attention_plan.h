// Divides blocks of attention among the threads, for prefill and decode alike.
//
// Order and rounding: attention_block.h.
// May vary: whether a block's spans run on one thread or on several.
#pragma once

#include <algorithm>

#include "kernels/cpu/attention_block.h"

LS_BEGIN_TARGET

// With fewer blocks than this for each thread, they are split into spans.
inline constexpr int kTasksPerThread = 4;
// The states of split spans wait in memory for the merge, and may have so many rows in all.
inline constexpr int kMaxSplitRows = 32 * 1024;

// for_each_block(visit) calls visit(block) on every block, the longest ones first if it can.
template <typename Block, typename ForEachBlock>
void AttendBlocks(Context& context, const AttentionShape& shape,
                  const ForEachBlock& for_each_block) {
  const int threads = context.pool.threads();
  int blocks = 0;
  int most_rows = 0;
  int most_keys = 0;
  int spans = 0;
  for_each_block([&](const Block& block) {
    ++blocks;
    most_rows = std::max(most_rows, block.heads * block.rows);
    most_keys = std::max(most_keys, block.EndKey(block.rows - 1) - block.FirstKey(0));
    spans = std::max(spans, SpansOf(block));
  });
  const bool split = threads > 1 && most_keys > kKeySpan && blocks < kTasksPerThread * threads &&
                     int64_t{blocks} * spans * most_rows <= kMaxSplitRows;

  struct Plan {
    Block* blocks;
    Softmax spans;  // [blocks, spans, rows], if the spans are split
  };
  const auto plan_layout = [&](Arena& arena) {
    return Plan{arena.Take<Block>(blocks),
                {arena, shape, split ? static_cast<size_t>(blocks) * spans * most_rows : 0}};
  };
  context.shared.Reserve(plan_layout);
  const Plan plan = context.shared.Get(plan_layout);
  Block* planned = plan.blocks;
  for_each_block([&](const Block& block) { *planned++ = block; });
  const auto split_state = [&](int block, int span) {
    return plan.spans.From((block * spans + span) * most_rows);
  };

  const auto layout = [&](Arena& arena) { return AttentionWorkspace(arena, shape); };
  context.per_thread.Reserve(layout);
  if (split) {
    context.pool.Run(
        {.count = blocks * spans, .max_chunk = 1}, [&](int begin, int end, int thread) {
          const AttentionWorkspace workspace = context.per_thread.Get(layout, thread);
          for (int task = begin; task < end; ++task) {
            const int block = task % blocks;
            const int span = task / blocks;
            const BlockAttention<Block> attention(shape, plan.blocks[block], workspace);
            if (span >= attention.spans()) continue;
            attention.LoadQueries();
            attention.AttendSpan(span, split_state(block, span));
          }
        });
  }
  Loop loop =
      LoopOver(blocks, int64_t{most_keys} * shape.key_dim * std::max(8, most_rows) / kLanes);
  loop.max_chunk = 1;
  context.pool.Run(loop, [&](int begin, int end, int thread) {
    const AttentionWorkspace workspace = context.per_thread.Get(layout, thread);
    for (int block = begin; block < end; ++block) {
      const BlockAttention<Block> attention(shape, plan.blocks[block], workspace);
      if (!split) attention.LoadQueries();
      for (int span = 0; span < attention.spans(); ++span) {
        if (!split) attention.AttendSpan(span, workspace.span);
        attention.MergeSpan(span, split ? split_state(block, span) : workspace.span);
      }
      attention.StoreOutput();
    }
  });
}

LS_END_TARGET
