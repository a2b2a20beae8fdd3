// Cuts causal GQA into blocks.
//
// Order and rounding: attention_block.h.
// May vary: the blocks.

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/kernels.h"

LS_BEGIN_TARGET
namespace {

constexpr int kBlockRows = 96;
// Memory is fastest in long runs, so a block with few rows takes several KV heads: up to so many
// bytes of a key, which lets two tiles stay in the L2 cache.
constexpr int kMaxKeyBytes = 1024;

// A KV head's rows in a sequence are numbered by query, then by query head.
struct CausalBlock {
  const AttentionArgs* args;
  const AttentionSequence* sequence;
  int group;  // query heads for each KV head
  int first_head;
  int heads;
  int first_row;
  int rows;

  int QueryOf(int row) const { return (first_row + row) / group; }
  int Token(int row) const { return sequence->first_query + QueryOf(row); }
  int QueryHead(int head, int row) const {
    return (first_head + head) * group + (first_row + row) % group;
  }
  int FirstPosition() const { return sequence->num_keys - sequence->num_queries; }

  Row Query(int head, int row) const {
    return {args->q, Token(row), QueryHead(head, row) * args->head_dim};
  }
  Row Output(int head, int row) const {
    return {args->out, Token(row), QueryHead(head, row) * args->head_dim};
  }
  int FirstKey(int row) const { return args->FirstKey(FirstPosition() + QueryOf(row)); }
  int EndKey(int row) const { return FirstPosition() + QueryOf(row) + 1; }
  int FirstRowThatSees(int key) const {
    return std::max(0, (key - FirstPosition()) * group - first_row);
  }
  int RowsThatSeeBelow(int key) const {
    return FirstKey(rows - 1) < key ? rows : FirstRowThatSees(key + args->window - 1);
  }

  void Find(KeyTile& tile) const {
    const AttentionBatch& batch = args->batch;
    const int col = first_head * args->head_dim;
    const int first = tile.first + tile.unseen;
    int block = sequence->first_block + first / batch.block_size;
    for (int j = tile.unseen, slot = first % batch.block_size; j < tile.count; ++j, ++slot) {
      if (slot == batch.block_size) {
        ++block;
        slot = 0;
      }
      tile.keys[j] =
          static_cast<const char*>(args->k.Address(batch.block_table[block] + slot, col));
      tile.values[j] =
          static_cast<const char*>(args->v.Address(batch.block_table[block] + slot, col));
    }
  }

  float Finish(int head, int row, float max, float sum) const {
    sum = WithSink(args->sinks, QueryHead(head, row), args->scale, max, sum);
    if (args->log_sum_exp != nullptr) {
      const int64_t first = int64_t{Token(row)} * (args->q.cols / args->head_dim);
      args->log_sum_exp[first + QueryHead(head, row)] = fmaf(max, args->scale, Log(sum));
    }
    return sum;
  }
};

}  // namespace

void Attention(Context& context, const AttentionArgs& args) {
  if (args.batch.num_sequences == 0) return;
  const std::span sequences(args.batch.sequences, args.batch.num_sequences);
  const AttentionShape shape{.arithmetic = context.ArithmeticOf(args.k.dtype),
                             .dtype = args.k.dtype,
                             .key_dim = args.head_dim,
                             .value_dim = args.head_dim,
                             .scale = args.scale,
                             .max_rows = kBlockRows,
                             .values_apart = true};
  const int kv_heads = args.k.cols / args.head_dim;
  const int group = args.q.cols / args.k.cols;

  // Blocks stay narrow enough for every thread to have a task.
  int64_t narrow_tasks = 0;
  for (const AttentionSequence& sequence : sequences) {
    const int keys = sequence.num_keys - args.FirstKey(sequence.num_keys - 1);
    narrow_tasks += int64_t{kv_heads} * CeilDiv(keys, kKeySpan) *
                    CeilDiv(sequence.num_queries * group, kBlockRows);
  }
  const int max_heads = std::max<int>(1, std::min<int64_t>(kMaxKeyBytes / shape.key_bytes(),
                                                           narrow_tasks / context.pool.threads()));

  // Late rows see the most keys and come first, so that the threads end on short tasks.
  AttendBlocks<CausalBlock>(context, shape, [&](const auto& visit) {
    for (const AttentionSequence& sequence : sequences) {
      const int rows = sequence.num_queries * group;
      const int heads = std::clamp(kBlockRows / rows, 1, max_heads);
      for (int head = 0; head < kv_heads; head += heads) {
        for (int row = RoundUp(rows, kBlockRows) - kBlockRows; row >= 0; row -= kBlockRows) {
          visit({.args = &args,
                 .sequence = &sequence,
                 .group = group,
                 .first_head = head,
                 .heads = std::min(heads, kv_heads - head),
                 .first_row = row,
                 .rows = std::min(kBlockRows, rows - row)});
        }
      }
    }
  });
}

LS_END_TARGET
