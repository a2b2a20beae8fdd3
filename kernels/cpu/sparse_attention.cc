// Cuts sparse attention into blocks: some heads of one query, which share its list of keys.
//
// Order and rounding: attention_block.h, over that list.
// May vary: the blocks.

#include <algorithm>

#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/kernels.h"

LS_BEGIN_TARGET
namespace {

constexpr int kBlockRows = 128;
// Every block packs the keys anew, which costs as much as several rows.
constexpr int kFewestRows = 16;

struct SparseBlock {
  static constexpr int heads = 1;
  const SparseAttentionArgs* args;
  int token;
  int keys;
  int first_row;
  int rows;

  Row Query(int, int row) const { return {args->q, token, (first_row + row) * args->key_dim}; }
  Row Output(int, int row) const { return {args->out, token, (first_row + row) * args->value_dim}; }
  int FirstKey(int) const { return 0; }
  int EndKey(int) const { return keys; }
  int FirstRowThatSees(int) const { return 0; }
  int RowsThatSeeBelow(int) const { return rows; }

  void Find(KeyTile& tile) const {
    for (int j = 0; j < tile.count; ++j) {
      tile.keys[j] = tile.values[j] = static_cast<const char*>(args->Key(token, tile.first + j));
    }
  }

  float Finish(int, int row, float max, float sum) const {
    return WithSink(args->sinks, first_row + row, args->scale, max, sum);
  }
};

// Threads divide a query's heads only where there are too few queries and whole spans to share.
int RowsPerBlock(const SparseAttentionArgs& args, int threads) {
  const int heads = args.heads();
  int64_t tasks = 0;
  int most_keys = 0;
  for (int token = 0; token < args.q.rows; ++token) {
    const int keys = args.Keys(args.places.positions[token]);
    tasks += std::max(1, keys / kKeySpan);
    most_keys = std::max(most_keys, keys);
  }
  if (int64_t{args.q.rows} * heads * CeilDiv(most_keys, kKeySpan) > kMaxSplitRows) {
    tasks = args.q.rows;
  }
  const int wanted = CeilDiv(2 * threads, std::min<int64_t>(tasks, 2 * threads));
  const int parts = std::min({wanted, threads, CeilDiv(heads, kFewestRows)});
  return CeilDiv(heads, std::max(parts, CeilDiv(heads, kBlockRows)));
}

}  // namespace

void SparseAttention(Context& context, const SparseAttentionArgs& args) {
  if (args.q.rows == 0) return;
  const int rows = RowsPerBlock(args, context.pool.threads());
  const AttentionShape shape{.arithmetic = context.ArithmeticOf(args.q.dtype),
                             .dtype = args.q.dtype,
                             .key_dim = args.key_dim,
                             .value_dim = args.value_dim,
                             .scale = args.scale,
                             .max_rows = std::min(kBlockRows, args.heads()),
                             .values_apart = false};
  AttendBlocks<SparseBlock>(context, shape, [&](const auto& visit) {
    for (int token = args.q.rows - 1; token >= 0; --token) {
      const int keys = args.Keys(args.places.positions[token]);
      for (int row = 0; row < args.heads(); row += rows) {
        visit({&args, token, keys, row, std::min(rows, args.heads() - row)});
      }
    }
  });
}

LS_END_TARGET
