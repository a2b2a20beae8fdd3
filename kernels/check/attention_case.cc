#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/check/cases.h"
#include "kernels/check/exact.h"

namespace lockstep::check {
namespace {

constexpr uint64_t kQueries = 30;

// The first sequence that has this one's key at that position.
int OwnerOf(const AttentionSpec& spec, int sequence, int position) {
  while (!spec.common_keys.empty() && position < spec.common_keys[sequence]) --sequence;
  return sequence;
}

// By channel, in the row of that position.
Values Keys(const AttentionSpec& spec, int sequence, int position) {
  return Noise(1000 + OwnerOf(spec, sequence, position));
}
Values ValuesOf(const AttentionSpec& spec, int sequence, int position) {
  if (sequence == spec.spoilt_sequence && position + 1 == spec.sequences[sequence].keys) {
    return [](int, int) { return NAN; };
  }
  return Noise(2000 + OwnerOf(spec, sequence, position));
}

float ScaleOf(const AttentionSpec& spec) {
  return spec.sharpness / std::sqrt(static_cast<float>(spec.head_dim));
}

float Sink(int head) { return Noise(31, 2)(0, head); }

int FirstKey(const AttentionSpec& spec, int position) {
  return AttentionArgs{.window = spec.window}.FirstKey(position);
}

// The batch that holds only some of the query rows, as a scheduler's chunk would.
struct Batch {
  struct Slot {
    int sequence = -1;  // unused, and NaN
    int position = 0;
  };

  Batch(const AttentionSpec& spec, RowRange rows) {
    int first_row = 0;
    for (int s = 0; s < std::ssize(spec.sequences); ++s) {
      const auto [queries, keys] = spec.sequences[s];
      const int first = std::max(first_row, rows.first);
      const int end = std::min(first_row + queries, rows.first + rows.count);
      first_row += queries;
      if (first >= end) continue;
      const int visible = keys - (first_row - end);
      sequences.push_back(
          {first - rows.first, end - first, visible, static_cast<int>(block_table.size())});
      max_queries = std::max(max_queries, end - first);
      max_keys = std::max(max_keys, visible);
      AddBlocks(spec, s, FirstKey(spec, visible - (end - first)), visible,
                spec.block_size > 0 ? spec.block_size : visible);
    }
  }

  // A sequence's own KV blocks lie in descending order, so that no two are interleaved by luck.
  // Those of nothing but `unseen` keys are wild.
  void AddBlocks(const AttentionSpec& spec, int sequence, int unseen, int keys, int block_size) {
    const int count = (keys + block_size - 1) / block_size;
    block_table.resize(block_table.size() + count, 1 << 28);
    for (int block = count - 1; block >= unseen / block_size; --block) {
      const int first = block * block_size;
      const int owner =
          spec.block_size > 0 ? OwnerOf(spec, sequence, first + block_size - 1) : sequence;
      const auto [place, is_new] =
          placed.try_emplace({owner, block}, static_cast<int>(slots.size()));
      if (is_new) slots.resize(slots.size() + block_size);
      block_table.end()[block - count] = place->second;
      for (int p = std::max(first, unseen); p < std::min(first + block_size, keys); ++p) {
        slots[place->second + p - first] = {sequence, p};
      }
    }
  }

  Matrix Cache(Rig& rig, const AttentionSpec& spec, decltype(&Keys) of) const {
    std::vector<Values> values;
    values.reserve(slots.size());
    for (const auto& [sequence, position] : slots) {
      values.push_back(sequence < 0 ? nullptr : of(spec, sequence, position));
    }
    return rig.Input({0, static_cast<int>(slots.size())}, spec.kv_heads * spec.head_dim, spec.dtype,
                     [&](int row, int col) {
                       return values[row] ? values[row](slots[row].position, col) : NAN;
                     });
  }

  std::vector<AttentionSequence> sequences;
  std::vector<int32_t> block_table;
  std::vector<Slot> slots;
  std::map<std::pair<int, int>, int> placed;  // the row of each owner's block
  int max_queries = 0;
  int max_keys = 0;
};

void AppendExact(const AttentionSpec& spec, int row, int head, int sequence, int visible,
                 std::vector<Bounded>& results) {
  const int dim = spec.head_dim;
  const int kv_col = head / (spec.heads / spec.kv_heads) * dim;
  ExactAttention attention{spec.dtype, ScaleOf(spec)};
  for (int p = FirstKey(spec, visible - 1); p < visible; ++p) {
    attention.keys.push_back(Rounded(spec.dtype, Keys(spec, sequence, p), p, kv_col, dim));
    attention.values.push_back(Rounded(spec.dtype, ValuesOf(spec, sequence, p), p, kv_col, dim));
  }
  attention.Append(Rounded(spec.dtype, Noise(kQueries), row, head * dim, dim),
                   spec.sinks ? Sink(head) : -kInfinity, results);
}

}  // namespace

OpCase AttentionCase(const AttentionSpec& spec) {
  const auto run = [=](Rig& rig, RowRange rows) {
    const Batch batch(spec, rows);
    const int cols = spec.heads * spec.head_dim;
    const Matrix out = rig.Output(rows.count, cols, spec.dtype);
    float* log_sum_exp = rig.OutputArray<float>(rows.count * spec.heads);
    const int block_size = spec.block_size > 0 ? spec.block_size : 1 << 30;
    const HostAttentionBatch host{batch.sequences, batch.block_table, block_size,
                                  spec.heads,      spec.kv_heads,     spec.head_dim};
    const void* plan = spec.planned ? rig.backend().device().PlanAttention(host) : nullptr;
    rig.ops().Attention({.q = rig.Input(rows, cols, spec.dtype, Noise(kQueries)),
                         .k = batch.Cache(rig, spec, Keys),
                         .v = batch.Cache(rig, spec, ValuesOf),
                         .head_dim = spec.head_dim,
                         .scale = ScaleOf(spec),
                         .batch = {.sequences = rig.Array(batch.sequences),
                                   .num_sequences = static_cast<int>(batch.sequences.size()),
                                   .block_table = rig.Array(batch.block_table),
                                   .block_size = block_size,
                                   .max_queries = batch.max_queries,
                                   .max_keys = batch.max_keys,
                                   .plan = plan},
                         .out = out,
                         .log_sum_exp = log_sum_exp,
                         .window = spec.window,
                         .sinks = spec.sinks ? rig.Array({0, spec.heads}, Sink) : nullptr});
    rig.Collect(out);
    rig.Collect(log_sum_exp, rows.count * spec.heads);
  };
  const auto exact = [=] {
    std::vector<Bounded> results;
    int row = 0;
    for (int s = 0; s < std::ssize(spec.sequences); ++s) {
      const auto [queries, keys] = spec.sequences[s];
      for (int visible = keys - queries + 1; visible <= keys; ++visible, ++row) {
        for (int h = 0; h < spec.heads; ++h) AppendExact(spec, row, h, s, visible, results);
      }
    }
    return results;
  };

  OpCase op{.name = absl::StrFormat("Attention %s %d/%d heads of %d, KV blocks of %d,",
                                    NameOf(spec.dtype), spec.heads, spec.kv_heads, spec.head_dim,
                                    spec.block_size),
            .run = run,
            .head_dim = spec.head_dim,
            .exact = exact};
  for (const auto& [queries, keys] : spec.sequences) {
    op.rows += queries;
    absl::StrAppendFormat(&op.name, " %d:%d", queries, keys);
  }
  if (!spec.common_keys.empty()) {
    absl::StrAppend(&op.name, ", sharing ", absl::StrJoin(spec.common_keys, " "));
  }
  if (!spec.planned) op.name += ", unplanned";
  if (spec.window > 0) absl::StrAppend(&op.name, ", window ", spec.window);
  if (spec.sinks) op.name += ", with sinks";
  return op;
}

}  // namespace lockstep::check
