// The ops around the experts. All are fp32, whatever the arithmetic of bf16 GEMMs.

#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep {
namespace {

using reference::Ranking;

struct Choice {
  std::vector<int> experts;    // best first
  std::vector<float> weights;  // of those experts
};

float SumInOrder(std::span<const float> terms) {
  return std::accumulate(terms.begin(), terms.end(), 0.0f);
}

// Softmax keeps the order, so the logits decide: two of them may differ where their probabilities
// do not. Renormalising the chosen probabilities is a softmax over the chosen logits.
Choice ChooseBySoftmax(std::span<const float> logits, const RoutingRule& rule) {
  Choice choice{.experts = Ranking(logits)};
  choice.experts.resize(rule.top_k);
  const float max = logits[choice.experts[0]];
  for (int expert : choice.experts) choice.weights.push_back(Exp(logits[expert] - max));
  const auto add = [&](int expert, float sum) { return sum + Exp(logits[expert] - max); };
  const float total = rule.normalize ? SumInOrder(choice.weights)
                                     : reference::WarpSum(static_cast<int>(logits.size()), add);
  for (float& weight : choice.weights) weight /= total;
  return choice;
}

// The groups that a token may use. A group scores the sum of its two best experts.
std::vector<bool> KeptGroups(std::span<const float> biased, const RoutingRule& rule) {
  if (rule.num_groups == 1) return {true};
  const size_t size = biased.size() / rule.num_groups;
  std::vector<float> scores;
  for (int group = 0; group < rule.num_groups; ++group) {
    const std::span<const float> members = biased.subspan(group * size, size);
    const std::vector<int> best = Ranking(members);
    scores.push_back(members[best[0]] + members[best[1]]);
  }
  const std::vector<int> best = Ranking(scores);
  std::vector<bool> kept(rule.num_groups);
  for (int i = 0; i < rule.top_groups; ++i) kept[best[i]] = true;
  return kept;
}

// The bias takes part in the choice, and not in the weights.
Choice ChooseBySigmoid(std::span<const float> logits, const float* bias, const RoutingRule& rule) {
  std::vector<float> biased(logits.size());
  for (size_t e = 0; e < logits.size(); ++e) biased[e] = Sigmoid(logits[e]) + bias[e];
  const std::vector<bool> kept = KeptGroups(biased, rule);
  const size_t group_size = logits.size() / rule.num_groups;

  Choice choice{.experts = Ranking(biased)};
  std::erase_if(choice.experts, [&](int expert) { return !kept[expert / group_size]; });
  choice.experts.resize(rule.top_k);
  for (int expert : choice.experts) choice.weights.push_back(Sigmoid(logits[expert]));
  const float total = rule.normalize ? SumInOrder(choice.weights) + 1e-20f : 1.0f;
  for (float& weight : choice.weights) weight = weight / total * rule.scale;
  return choice;
}

// Every step rounds, as in a router that runs in the activation type.
Choice ChooseBySqrtSoftplus(std::span<const float> logits, const RouteArgs& args, int row) {
  const auto round = [&](float x) { return RoundTo(args.weight_rounding, x); };
  const auto score = [&](size_t expert) { return round(sqrtf(round(Softplus(logits[expert])))); };
  const RoutingRule& rule = args.rule;
  Choice choice;
  if (args.table != nullptr) {
    const int32_t* experts = args.table + int64_t{args.token_ids[row]} * rule.top_k;
    choice.experts.assign(experts, experts + rule.top_k);
  } else {
    std::vector<float> biased(logits.size());
    for (size_t e = 0; e < logits.size(); ++e) biased[e] = score(e) + args.bias[e];
    choice.experts = Ranking(biased);
    choice.experts.resize(rule.top_k);
  }
  for (int expert : choice.experts) choice.weights.push_back(score(expert));
  const float total = rule.normalize ? round(round(SumInOrder(choice.weights)) + 1e-20f) : 1.0f;
  for (float& weight : choice.weights) weight = round(weight / total) * rule.scale;
  return choice;
}

}  // namespace

void ReferenceOps::RouterLogits(const RouterLogitsArgs& args) {
  for (int row = 0; row < args.x.rows; ++row) {
    const std::vector<float> x = reference::RowOf(args.x, row);
    for (int expert = 0; expert < args.out.cols; ++expert) {
      const float* weight = args.weight + int64_t{expert} * args.x.cols;
      const auto add = [&](int i, float sum) { return fmaf(x[i], weight[i], sum); };
      const float sum = reference::WarpSum(args.x.cols, add);
      args.out.Set(row, expert, args.bias != nullptr ? sum + args.bias[expert] : sum);
    }
  }
}

void ReferenceOps::Route(const RouteArgs& args) {
  const RoutingRule& rule = args.rule;
  for (int row = 0; row < args.logits.rows; ++row) {
    const std::vector<float> logits = reference::RowOf(args.logits, row);
    const Choice choice = rule.scoring == Scoring::kSoftmax ? ChooseBySoftmax(logits, rule)
                          : rule.scoring == Scoring::kSigmoid
                              ? ChooseBySigmoid(logits, args.bias, rule)
                              : ChooseBySqrtSoftplus(logits, args, row);
    for (int i = 0; i < rule.top_k; ++i) {
      args.expert_ids[row * rule.top_k + i] = choice.experts[i];
      args.weights[row * rule.top_k + i] = RoundTo(args.weight_rounding, choice.weights[i]);
    }
  }
}

void ReferenceOps::Dispatch(const DispatchArgs& args) {
  std::fill_n(args.slot_rows, args.tokens * args.top_k, kNoRow);
  int row = 0;
  for (int expert = 0; expert < args.num_experts; ++expert) {
    args.offsets[expert] = row;
    for (int slot = 0; slot < args.tokens * args.top_k; ++slot) {
      if (args.expert_ids[slot] != args.first_expert + expert) continue;
      args.sources[row] = slot / args.top_k;
      args.slot_rows[slot] = row++;
    }
  }
  args.offsets[args.num_experts] = row;
}

void ReferenceOps::LookUp(const LookUpArgs& args) {
  for (int i = 0; i < args.count; ++i) args.out[i] = args.table[args.ids[i]] + i * args.step;
}

void ReferenceOps::Combine(const CombineArgs& args) {
  for (int token = 0; token < args.out.rows; ++token) {
    std::vector<int> slots(args.top_k);
    std::iota(slots.begin(), slots.end(), token * args.top_k);
    std::sort(slots.begin(), slots.end(),
              [&](int a, int b) { return args.expert_ids[a] < args.expert_ids[b]; });
    for (int col = 0; col < args.out.cols; ++col) {
      float sum = 0;
      for (int slot : slots) {
        sum = fmaf(args.weights[slot], args.rows.Get(args.slot_rows[slot], col), sum);
      }
      args.out.Set(token, col, sum);
    }
  }
}

}  // namespace lockstep
