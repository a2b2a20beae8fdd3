// The ops around the experts.
//
// Order: a router logit and a softmax over all experts are warp sums. Chosen scores are added best
// first. Combine is one chain of fused multiply-adds an output, in ascending expert id.
// Rounding: fp32 throughout. A logit, a routing weight or a combined output is rounded once.
// The sqrt-softplus router also rounds at each of its steps.
// May vary: the vector width, the router's blocks, and which thread takes a token.

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"

LS_BEGIN_TARGET
namespace {

// A block of the router's weight and the tokens that use it fit in the L2 cache.
constexpr int kLogitTokens = 16;
constexpr int kLogitExperts = 8;

// Ranks are distinct, and a greater one is better: a greater value, or else a lower index.
uint64_t RankOf(float value, int index) {
  return uint64_t{OrderKey(value)} << 32 | ~static_cast<uint32_t>(index);
}
int IndexOf(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

void MoveBestToFront(uint64_t* ranks, int count, int best) {
  std::partial_sort(ranks, ranks + best, ranks + count, std::greater<>());
}

// Each array has room for every expert.
struct RouteWorkspace {
  float* scores;
  uint64_t* ranks;
  uint64_t* group_ranks;
};

// One token's part of RouteArgs.
struct Choice {
  int32_t* experts;
  float* weights;
};

void ChooseBySoftmax(const RouteArgs& args, int token, const RouteWorkspace& workspace,
                     const Choice& choice) {
  const int experts = args.logits.cols;
  const int top_k = args.rule.top_k;
  float* const logits = workspace.scores;
  Convert(Row(args.logits, token), Row(logits), experts);
  for (int expert = 0; expert < experts; ++expert) {
    workspace.ranks[expert] = RankOf(logits[expert], expert);
  }
  MoveBestToFront(workspace.ranks, experts, top_k);

  const float max = logits[IndexOf(workspace.ranks[0])];
  float total = 0;
  for (int i = 0; i < top_k; ++i) {
    choice.experts[i] = IndexOf(workspace.ranks[i]);
    choice.weights[i] = lockstep::Exp(logits[choice.experts[i]] - max);
    total += choice.weights[i];
  }
  if (!args.rule.normalize) {
    total = WarpSum(experts, [&](int i, int n, Vec sums) {
      return sums + FillBeyond(n, Exp(Row(logits).Get(i, n) - Splat(max)), 0);
    });
  }
  for (int i = 0; i < top_k; ++i) choice.weights[i] /= total;
}

// Gives the rank 0, which is below every expert's, to those outside the best groups.
void DropWorseGroups(const RouteArgs& args, const RouteWorkspace& workspace) {
  const RoutingRule& rule = args.rule;
  const int size = args.logits.cols / rule.num_groups;
  const auto biased = [&](uint64_t rank) {
    return workspace.scores[IndexOf(rank)] + args.bias[IndexOf(rank)];
  };
  for (int group = 0; group < rule.num_groups; ++group) {
    uint64_t* members = workspace.ranks + group * size;
    MoveBestToFront(members, size, 2);
    workspace.group_ranks[group] = RankOf(biased(members[0]) + biased(members[1]), group);
  }
  MoveBestToFront(workspace.group_ranks, rule.num_groups, rule.top_groups);
  for (int i = rule.top_groups; i < rule.num_groups; ++i) {
    std::fill_n(workspace.ranks + IndexOf(workspace.group_ranks[i]) * size, size, 0);
  }
}

// The bias takes part in the choice among the scores.
void ChooseByBiasedScores(const RouteArgs& args, const RouteWorkspace& workspace,
                          const Choice& choice) {
  const RoutingRule& rule = args.rule;
  const int experts = args.logits.cols;
  for (int expert = 0; expert < experts; ++expert) {
    workspace.ranks[expert] = RankOf(workspace.scores[expert] + args.bias[expert], expert);
  }
  if (rule.scoring == Scoring::kSigmoid && rule.num_groups > 1) DropWorseGroups(args, workspace);
  MoveBestToFront(workspace.ranks, experts, rule.top_k);
  for (int i = 0; i < rule.top_k; ++i) choice.experts[i] = IndexOf(workspace.ranks[i]);
}

// Turns the chosen experts' scores into weights. Each step rounds to `dtype`.
void Weigh(const RoutingRule& rule, DType dtype, const float* scores, const Choice& choice) {
  const auto round = [=](float x) { return lockstep::RoundTo(dtype, x); };
  float sum = 0;
  for (int i = 0; i < rule.top_k; ++i) sum += scores[choice.experts[i]];
  const float total = rule.normalize ? round(round(sum) + 1e-20f) : 1.0f;
  for (int i = 0; i < rule.top_k; ++i) {
    choice.weights[i] = round(scores[choice.experts[i]] / total) * rule.scale;
  }
}

void ChooseBySigmoid(const RouteArgs& args, int token, const RouteWorkspace& workspace,
                     const Choice& choice) {
  const Row logits(args.logits, token);
  ForEachVector(args.logits.cols,
                [&](int i, int n) { Row(workspace.scores).Set(i, n, Sigmoid(logits.Get(i, n))); });
  ChooseByBiasedScores(args, workspace, choice);
  Weigh(args.rule, DType::kF32, workspace.scores, choice);
}

void ChooseBySqrtSoftplus(const RouteArgs& args, int token, const RouteWorkspace& workspace,
                          const Choice& choice) {
  const DType dtype = args.weight_rounding;
  const int top_k = args.rule.top_k;
  const Row logits(args.logits, token);
  ForEachVector(args.logits.cols, [&](int i, int n) {
    Row(workspace.scores)
        .Set(i, n, RoundTo(dtype, Sqrt(RoundTo(dtype, Softplus(logits.Get(i, n))))));
  });
  if (args.table != nullptr) {
    std::copy_n(args.table + int64_t{args.token_ids[token]} * top_k, top_k, choice.experts);
  } else {
    ChooseByBiasedScores(args, workspace, choice);
  }
  Weigh(args.rule, dtype, workspace.scores, choice);
}

// The slot whose expert is the lowest above `expert`.
int NextSlot(const int32_t* experts, int top_k, int expert) {
  int next = -1;
  for (int slot = 0; slot < top_k; ++slot) {
    if (experts[slot] > expert && (next < 0 || experts[slot] < experts[next])) next = slot;
  }
  return next;
}

}  // namespace

void RouterLogits(Context& context, const RouterLogitsArgs& args) {
  const int depth = args.x.cols;
  const int expert_blocks = CeilDiv(args.out.cols, kLogitExperts);
  const auto layout = [&](Arena& arena) { return arena.Take<float>(depth); };
  context.per_thread.Reserve(layout);
  const Loop loop =
      LoopOver(CeilDiv(args.x.rows, kLogitTokens) * expert_blocks, kLogitExperts * depth);
  context.pool.Run(loop, [&](int begin, int end, int thread) {
    float* const x = context.per_thread.Get(layout, thread);
    for (int block = begin; block < end; ++block) {
      const int first_token = block / expert_blocks * kLogitTokens;
      const int first_expert = block % expert_blocks * kLogitExperts;
      const int end_token = std::min(args.x.rows, first_token + kLogitTokens);
      const int end_expert = std::min(args.out.cols, first_expert + kLogitExperts);
      for (int token = first_token; token < end_token; ++token) {
        Convert(Row(args.x, token), Row(x), depth);
        for (int expert = first_expert; expert < end_expert; ++expert) {
          const float sum = WarpDot(Row(x), Row(args.weight + int64_t{expert} * depth), depth);
          args.out.Set(token, expert, args.bias != nullptr ? sum + args.bias[expert] : sum);
        }
      }
    }
  });
}

void Route(Context& context, const RouteArgs& args) {
  const int experts = args.logits.cols;
  const int top_k = args.rule.top_k;
  const auto layout = [&](Arena& arena) {
    return RouteWorkspace{arena.Take<float>(experts), arena.Take<uint64_t>(experts),
                          arena.Take<uint64_t>(experts)};
  };
  context.per_thread.Reserve(layout);
  const auto choose = args.rule.scoring == Scoring::kSoftmax   ? ChooseBySoftmax
                      : args.rule.scoring == Scoring::kSigmoid ? ChooseBySigmoid
                                                               : ChooseBySqrtSoftplus;
  context.pool.Run(LoopOver(args.logits.rows, 16 * experts), [&](int begin, int end, int thread) {
    const RouteWorkspace workspace = context.per_thread.Get(layout, thread);
    for (int token = begin; token < end; ++token) {
      const Choice choice{args.expert_ids + token * top_k, args.weights + token * top_k};
      choose(args, token, workspace, choice);
      for (int i = 0; i < top_k; ++i) {
        choice.weights[i] = lockstep::RoundTo(args.weight_rounding, choice.weights[i]);
      }
    }
  });
}

// A counting sort. Filling each expert's rows from the back moves its offset from their end to
// their start.
void Dispatch(Context& /*context*/, const DispatchArgs& args) {
  const int slots = args.tokens * args.top_k;
  std::fill_n(args.offsets, args.num_experts + 1, 0);
  const std::span<int32_t> ends(args.offsets, args.num_experts);
  const auto expert_of = [&](int slot) -> size_t {
    return int64_t{args.expert_ids[slot]} - args.first_expert;
  };
  for (int slot = 0; slot < slots; ++slot) {
    if (expert_of(slot) < ends.size()) ++ends[expert_of(slot)];
  }
  std::partial_sum(args.offsets, args.offsets + args.num_experts + 1, args.offsets);
  for (int slot = slots - 1; slot >= 0; --slot) {
    const int row = expert_of(slot) < ends.size() ? --ends[expert_of(slot)] : kNoRow;
    if (row != kNoRow) args.sources[row] = slot / args.top_k;
    args.slot_rows[slot] = row;
  }
}

void LookUp(Context& /*context*/, const LookUpArgs& args) {
  for (int i = 0; i < args.count; ++i) args.out[i] = args.table[args.ids[i]] + i * args.step;
}

void Combine(Context& context, const CombineArgs& args) {
  const int cols = args.out.cols;
  const auto layout = [&](Arena& arena) { return arena.Take<float>(RoundUp(cols, kLanes)); };
  context.per_thread.Reserve(layout);
  const Loop loop = LoopOver(args.out.rows, args.top_k * cols / 4);
  context.pool.Run(loop, [&](int begin, int end, int thread) {
    float* const sums = context.per_thread.Get(layout, thread);
    for (int token = begin; token < end; ++token) {
      const int first = token * args.top_k;
      std::fill_n(sums, RoundUp(cols, kLanes), 0.0f);
      for (int added = 0, expert = -1; added < args.top_k; ++added) {
        const int slot = first + NextSlot(args.expert_ids + first, args.top_k, expert);
        expert = args.expert_ids[slot];
        const Row row(args.rows, args.slot_rows[slot]);
        const Vec weight = Splat(args.weights[slot]);
        ForEachVector(cols, [&](int i, int n) {
          Store(MulAdd(weight, row.Get(i, n), Load(sums + i)), sums + i);
        });
      }
      Convert(Row(sums), Row(args.out, token), cols);
    }
  });
}

LS_END_TARGET
