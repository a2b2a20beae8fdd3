// How a warp chooses a token's experts. route.cu states the order and the rounding.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/quad.cuh"

namespace lockstep::cuda {

// The score of a rule that takes each logit alone.
__device__ __forceinline__ float ScoreOf(const RouteArgs& args, float logit) {
  if (args.rule.scoring == Scoring::kSigmoid) return Sigmoid(logit);
  return RoundTo(args.weight_rounding, sqrtf(RoundTo(args.weight_rounding, Softplus(logit))));
}

// What an expert competes with.
__device__ __forceinline__ float Merit(const RouteArgs& args, int token, int expert) {
  const float logit = args.logits.Get(token, expert);
  return args.rule.scoring == Scoring::kSoftmax ? logit : ScoreOf(args, logit) + args.bias[expert];
}

// The key of the sum of a group's two best merits.
__device__ __forceinline__ uint32_t GroupKey(const RouteArgs& args, int token, const uint32_t* keys,
                                             int first, int end) {
  Candidate best;
  Candidate second;
  for (int expert = first; expert < end; ++expert) {
    second.Consider(keys[expert], expert);
    if (second.key > best.key) {
      const Candidate beaten = best;
      best = second;
      second = beaten;
    }
  }
  return OrderKey(Merit(args, token, static_cast<int>(best.index)) +
                  Merit(args, token, static_cast<int>(second.index)));
}

// Clears the keys of the experts outside the best groups. A lane has whole groups.
__device__ __forceinline__ void DropGroups(const RouteArgs& args, int token, uint32_t* keys,
                                           uint32_t* group_keys) {
  const int groups = args.rule.num_groups;
  const int size = args.logits.cols / groups;
  __syncwarp();
  for (int group = Lane(); group < groups; group += kWarpSize) {
    group_keys[group] = GroupKey(args, token, keys, group * size, (group + 1) * size);
  }
  __syncwarp();
  for (int group = Lane(); group < groups; group += kWarpSize) {
    const uint32_t key = group_keys[group];
    int better = 0;
    for (int other = 0; other < groups; ++other) {
      better += group_keys[other] > key || (group_keys[other] == key && other < group);
    }
    if (better < args.rule.top_groups) continue;
    for (int i = 0; i < size; ++i) keys[group * size + i] = 0;
  }
  __syncwarp();
}

struct alignas(16) KeyQuad {
  uint32_t keys[kQuad];
};

// Every 32nd quad of experts is a lane's. The last quad is filled with zeros.
__device__ __forceinline__ void StoreKeys(const RouteArgs& args, int token, uint32_t* keys) {
  const int experts = args.logits.cols;
#pragma unroll 1
  for (int first = Lane() * kQuad; first < experts; first += kWarpSize * kQuad) {
    Quad merits = LoadQuad(args.logits, token, first, experts);
    if (args.rule.scoring != Scoring::kSoftmax) {
      const Quad bias = LoadQuad(args.bias, first, experts);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) merits[i] = ScoreOf(args, merits[i]) + bias[i];
    }
    KeyQuad quad;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) quad.keys[i] = first + i < experts ? OrderKey(merits[i]) : 0;
    *reinterpret_cast<KeyQuad*>(keys + first) = quad;
  }
}

// Takes the best expert out of the running. Each lane touches its own keys alone.
__device__ __forceinline__ int TakeBest(uint32_t* keys, int experts) {
  Candidate mine;
#pragma unroll 1
  for (int first = 0; first < experts; first += kWarpSize * kQuad) {
    const int own = first + Lane() * kQuad;
    const KeyQuad quad = own < experts ? *reinterpret_cast<KeyQuad*>(keys + own) : KeyQuad{};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) mine.Consider(quad.keys[i], own + i);
  }
  const uint32_t best = WarpBest(mine).index;
  if (best == mine.index) keys[best] = 0;
  return static_cast<int>(best);
}

LS_HOST_DEVICE int WholeQuads(int words) { return CeilDiv(words, kQuad) * kQuad; }

// The words of shared memory that a warp needs.
LS_HOST_DEVICE int RouteWords(const RouteArgs& args) {
  return WholeQuads(args.logits.cols) + WholeQuads(args.rule.num_groups);
}

// `keys` has RouteWords, and is aligned to a quad. It holds 0, which no float has, for an expert
// that is out.
__device__ __forceinline__ void RouteToken(const RouteArgs& args, int token, uint32_t* keys) {
  const RoutingRule& rule = args.rule;
  const bool softmax = rule.scoring == Scoring::kSoftmax;
  const int experts = args.logits.cols;
  const int32_t* listed = nullptr;
  if (args.table != nullptr) {
    listed = args.table + int64_t{args.token_ids[token]} * rule.top_k;
  } else {
    StoreKeys(args, token, keys);
  }
  if (rule.scoring == Scoring::kSigmoid && rule.num_groups > 1) {
    DropGroups(args, token, keys, keys + WholeQuads(experts));
  }

  int32_t* ids = args.expert_ids + int64_t{token} * rule.top_k;
  float* weights = args.weights + int64_t{token} * rule.top_k;
  // A lane scores one choice of each 32, and keeps the score in a register if it has only one.
  float max = 0;
  float total = 0;
  float score = 0;
#pragma unroll 1
  for (int first = 0; first < rule.top_k; first += kWarpSize) {
    const int count = min(kWarpSize, rule.top_k - first);
    int expert = listed != nullptr && Lane() < count ? listed[first + Lane()] : 0;
#pragma unroll 1
    for (int choice = 0; listed == nullptr && choice < count; ++choice) {
      const int best = TakeBest(keys, experts);
      if (choice == Lane()) expert = best;
    }
    const float logit = args.logits.Get(token, expert);
    if (first == 0) max = __shfl_sync(kAllLanes, logit, 0);
    score = softmax ? Exp(logit - max) : ScoreOf(args, logit);
#pragma unroll 8
    for (int choice = 0; choice < count; ++choice) total += __shfl_sync(kAllLanes, score, choice);
    if (Lane() < count) {
      ids[first + Lane()] = expert;
      if (rule.top_k > kWarpSize) weights[first + Lane()] = score;
    }
  }

  const DType inner = rule.scoring == Scoring::kSqrtSoftplus ? args.weight_rounding : DType::kF32;
  if (!softmax) {
    total = rule.normalize ? RoundTo(inner, RoundTo(inner, total) + 1e-20f) : 1.0f;
  } else if (!rule.normalize) {
    const auto add = [&](float logit, float sum) { return sum + Exp(logit - max); };
    const void* row = args.logits.Address(token);
    total = args.logits.dtype == DType::kBf16
                ? WarpSum(static_cast<const Bf16*>(row), experts, add)
                : WarpSum(static_cast<const float*>(row), experts, add);
  }
  const float scale = softmax ? 1.0f : rule.scale;
#pragma unroll 1
  for (int choice = Lane(); choice < rule.top_k; choice += kWarpSize) {
    if (rule.top_k > kWarpSize) score = weights[choice];
    weights[choice] = RoundTo(args.weight_rounding, RoundTo(inner, score / total) * scale);
  }
}

}  // namespace lockstep::cuda
