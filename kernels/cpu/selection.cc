// Scores the entries that each query sees, and keeps the best. Entries lie across the lanes.
//
// Order: a head's score is one chain along the key (panel.cc). Four partial sums take two of every
// eight heads each. Nothing is rounded to the activation type.
// May vary: the vector width, which queries share a tile of keys, and which thread takes what.

#include <algorithm>
#include <numeric>
#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/key_tile.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

constexpr int kTaskTokens = 4;
constexpr int kTaskEntries = 8 * kKeyTile;
// A batch is taken in waves of about so many scores, which wait in memory for the choice.
constexpr int kWaveScores = 1 << 18;

// Some entries of one sequence, for consecutive queries that share the packing of their keys.
struct Task {
  int first_token;
  int tokens;
  int first_entry;
  int end_entry;
};

// The scores of one query, as OrderKey gives them.
struct Ranks {
  uint32_t* keys;
  int count;
};

struct Workspace {
  float* q;         // [tokens, heads, key]
  float* weights;   // [tokens, heads]
  float* products;  // [heads, kKeyTile]
  char* panels;
};

// The entries that a query must score: none, if it keeps all that it sees.
int Contenders(const SelectArgs& args, int token) {
  const int visible = args.keys.Visible(args.places.positions[token]);
  return visible > args.top_k ? visible : 0;
}

// Rows a power of two apart would compete for the same cache sets.
int QueryStride(const SelectArgs& args) {
  return RoundUp(args.keys.rows.cols, kLanes) + kCacheLine / sizeof(float);
}

void AddHeads(const float* products, const float* weights, int heads, int count, uint32_t* keys) {
  float scores[kKeyTile];
  for (int j = 0; j < count; j += kLanes) {
    Vec sums[4] = {Splat(0), Splat(0), Splat(0), Splat(0)};
    for (int first = 0; first < heads; first += 8) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if (first + i >= heads) continue;
        const Vec product = Load(products + (first + i) * kKeyTile + j);
        const Vec relu = IfThenElse(Lt(Splat(0), product), product, Splat(0));
        sums[i / 2] = MulAdd(Splat(weights[first + i]), relu, sums[i / 2]);
      }
    }
    Store((sums[0] + sums[1]) + (sums[2] + sums[3]), scores + j);
  }
  for (int j = 0; j < count; ++j) keys[j] = OrderKey(scores[j]);
}

// `ranks` are those of the task's tokens.
void Score(Arithmetic arithmetic, const SelectArgs& args, const Task& task, const Ranks* ranks,
           const Workspace& workspace) {
  const Matrix& keys = args.keys.rows;
  const int heads = args.weights.cols;
  const int stride = QueryStride(args);
  for (int t = 0; t < task.tokens; ++t) {
    const int token = task.first_token + t;
    Convert(Row(args.weights, token), Row(workspace.weights + t * heads), heads);
    for (int head = 0; head < heads; ++head) {
      Convert(Row(args.q, token, head * keys.cols), Row(workspace.q + (t * heads + head) * stride),
              keys.cols);
    }
  }
  const auto find = [&](KeyTile& tile) {
    for (int j = 0; j < tile.count; ++j) {
      const int row = args.keys.RowOf(args.places, task.first_token, tile.first + j);
      tile.keys[j] = static_cast<const char*>(keys.Address(row));
    }
  };
  const int row_bytes = keys.cols * SizeOf(keys.dtype);
  const int panel_bytes = keys.cols * LineBytes(keys.dtype);
  KeyTile tiles[2];
  tiles[0].Locate(task.first_entry, task.end_entry, find);
  TilePrefetcher(tiles[0], false, row_bytes, 1).Step();
  for (int i = 0; tiles[i].count > 0; i ^= 1) {
    const KeyTile& tile = tiles[i];
    tiles[i ^ 1].Locate(tile.first + kKeyTile, task.end_entry, find);
    TilePrefetcher next(tiles[i ^ 1], false, row_bytes, (1 + task.tokens) * kKeyTile / kPanel);
    for (int j = 0; j < tile.count; j += kPanel) {
      next.Step();
      PackPanel(keys.dtype, {tile.keys + j, 0, keys.cols},
                workspace.panels + j / kPanel * panel_bytes);
    }
    for (int t = 0; t < task.tokens; ++t) {
      const int count = std::min(tile.count, ranks[t].count - tile.first);
      if (count <= 0) continue;
      for (int j = 0; j < count; j += kPanel) {
        next.Step();
        Multiply({.arithmetic = arithmetic,
                  .x = workspace.q + t * heads * stride,
                  .x_stride = stride,
                  .rows = heads,
                  .depth = keys.cols,
                  .dtype = keys.dtype,
                  .panels = workspace.panels + j / kPanel * panel_bytes,
                  .num_panels = 1,
                  .sums = workspace.products + j,
                  .sums_stride = kKeyTile});
      }
      AddHeads(workspace.products, workspace.weights + t * heads, heads, count,
               ranks[t].keys + tile.first);
    }
  }
}

// The compiler makes vectors of this loop.
int CountAbove(const Ranks& ranks, uint32_t key) {
  int count = 0;
  for (int i = 0; i < ranks.count; ++i) count += ranks.keys[i] > key ? 1 : 0;
  return count;
}

// Bisects for the worst key that is kept. Counting has no branch to mispredict, so its 32 passes
// cost less than one partial sort.
void KeepBest(const Ranks& ranks, int top_k, int32_t* selected) {
  uint32_t worst = 0;
  for (uint32_t bit = 1u << 31; bit != 0; bit >>= 1) {
    if (CountAbove(ranks, (worst | bit) - 1) >= top_k) worst |= bit;
  }
  int ties = top_k - CountAbove(ranks, worst);
  for (int entry = 0, kept = 0; kept < top_k; ++entry) {
    selected[kept] = entry;
    kept += ranks.keys[entry] > worst ? 1 : 0;
    if (ranks.keys[entry] == worst && ties-- > 0) ++kept;
  }
}

void Choose(const SelectArgs& args, int token, const Ranks& ranks) {
  int32_t* const selected = args.selected + int64_t{token} * args.top_k;
  if (ranks.count > 0) return KeepBest(ranks, args.top_k, selected);
  const int visible = args.keys.Visible(args.places.positions[token]);
  std::iota(selected, selected + visible, 0);
  std::fill(selected + visible, selected + args.top_k, kNoRow);
}

struct Wave {
  int first_token = 0;
  int tokens = 0;
  int scores = 0;
};

struct Plan {
  Ranks* ranks;  // [tokens]
  uint32_t* keys;
  Task* tasks;
};

// Returns how many tasks there are.
int PlanWave(const SelectArgs& args, const Wave& wave, const Plan& plan) {
  uint32_t* keys = plan.keys;
  for (int t = 0; t < wave.tokens; keys += plan.ranks[t++].count) {
    plan.ranks[t] = {keys, Contenders(args, wave.first_token + t)};
  }
  const int32_t* sequences = args.places.first_blocks + wave.first_token;
  int tasks = 0;
  for (int first = 0, end = 0; first < wave.tokens; first = end) {
    int entries = 0;
    while (end < std::min(wave.tokens, first + kTaskTokens) && sequences[end] == sequences[first]) {
      entries = std::max(entries, plan.ranks[end++].count);
    }
    for (int entry = 0; entry < entries; entry += kTaskEntries) {
      plan.tasks[tasks++] = {wave.first_token + first, end - first, entry,
                             std::min(entries, entry + kTaskEntries)};
    }
  }
  return tasks;
}

void RunWave(Context& context, const SelectArgs& args, const Wave& wave) {
  const auto plan_layout = [&](Arena& arena) {
    return Plan{arena.Take<Ranks>(wave.tokens), arena.Take<uint32_t>(wave.scores),
                arena.Take<Task>(wave.tokens + wave.scores / kTaskEntries)};
  };
  const int heads = args.weights.cols;
  const auto layout = [&](Arena& arena) {
    return Workspace{arena.Take<float>(kTaskTokens * heads * QueryStride(args)),
                     arena.Take<float>(kTaskTokens * heads), arena.Take<float>(heads * kKeyTile),
                     arena.Take<char>(sizeof(float) * kKeyTile * args.keys.rows.cols)};
  };
  context.shared.Reserve(plan_layout);
  context.per_thread.Reserve(layout);
  const Plan plan = context.shared.Get(plan_layout);

  const Loop scoring{.count = PlanWave(args, wave, plan), .max_chunk = 1};
  context.pool.Run(scoring, [&](int begin, int end, int thread) {
    const Workspace workspace = context.per_thread.Get(layout, thread);
    for (const Task& task : std::span(plan.tasks + begin, plan.tasks + end)) {
      Score(context.ArithmeticOf(args.keys.rows.dtype), args, task,
            plan.ranks + (task.first_token - wave.first_token), workspace);
    }
  });
  const Loop choosing = LoopOver(wave.tokens, args.top_k + int64_t{8} * wave.scores / wave.tokens);
  context.pool.Run(choosing, [&](int begin, int end, int) {
    for (int t = begin; t < end; ++t) Choose(args, wave.first_token + t, plan.ranks[t]);
  });
}

}  // namespace

void Select(Context& context, const SelectArgs& args) {
  Wave wave;
  for (int token = 0; token < args.q.rows; ++token) {
    wave.scores += Contenders(args, token);
    const bool full = ++wave.tokens % kTaskTokens == 0 && wave.scores >= kWaveScores;
    if (!full && token + 1 < args.q.rows) continue;
    RunWave(context, args, wave);
    wave = {.first_token = token + 1};
  }
}

LS_END_TARGET
