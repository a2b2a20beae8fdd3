// How the decodes of a batch, its sequences with one query, are divided among blocks.
//
// An item is one span of keys for one or more sequences, its members. Members have the same KV
// blocks from the start of the span to `shared_end`, so a thread block reads those keys once for
// all of them. The samples of an RL group share their prompt in this way. The rest of the span is
// read for each member in turn.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace lockstep {

struct HostAttentionBatch;

namespace cuda {

// A thread block's rows are its members' query heads for one KV head, at most kDecodeHeads of each.
inline constexpr int kDecodeHeads = 16;
LS_HOST_DEVICE constexpr int DecodeRows(int head_dim) {
  return head_dim <= kUsualHeadDim ? 64 : 32;
}
// The numerators that a span's result has room for.
constexpr int SlotDim(int head_dim) {
  return head_dim <= kUsualHeadDim ? kUsualHeadDim : kMaxHeadDim;
}

// The most tiles of keys that an item of several members reads.
inline constexpr int kMaxGroupTiles = 2 * kKeySpan / kKeyTile;

inline constexpr int32_t kNoSlot = -1;

struct DecodeMember {
  int32_t token = 0;  // its row of q
  int32_t num_keys = 0;
  int32_t first_block = 0;
  // Where its spans' results lie in the workspace, one after another. With kNoSlot, one item has
  // all of its keys. If those are several spans, it is that item's only member.
  int32_t first_slot = kNoSlot;
};

struct DecodeItem {
  int32_t first_member = 0;
  int32_t members = 0;
  int32_t first_key = 0;
  int32_t shared_end = 0;  // whole tiles from `first_key` on
  int32_t end_key = 0;
  int32_t tiles = 0;   // that a thread block reads
  DecodeMember first;  // a copy, which spares a block one dependent load
};

// On the device, the items follow this and the members follow them.
struct DecodePlanHeader {
  int32_t items = 0;
};

// The blocks that an item takes. Each slot has a counter for each of them.
LS_HOST_DEVICE int BlocksPerItem(int heads, int kv_heads) {
  return kv_heads * CeilDiv(heads / kv_heads, kDecodeHeads);
}

// The workspace's counters that slots may have. The one after them is the queue of work.
inline constexpr int kSlotCounters = Workspace::kCounters - 1;

struct DecodePlan {
  std::vector<DecodeItem> items;  // the longest first
  std::vector<DecodeMember> members;

  // As the kernel reads it.
  std::vector<std::byte> Bytes() const;
};

// The plan is empty if there are no decodes, or more than the workspace's plan can hold.
DecodePlan PlanDecodes(const HostAttentionBatch& batch, const Workspace& workspace,
                       int multiprocessors);

}  // namespace cuda
}  // namespace lockstep
