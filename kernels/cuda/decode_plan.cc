#include "kernels/cuda/decode_plan.h"

#include <algorithm>
#include <climits>
#include <iterator>
#include <utility>

#include "kernels/cuda/kernels.h"
#include "kernels/device.h"

namespace lockstep::cuda {
namespace {

struct Decode {
  DecodeMember member;
  std::span<const int32_t> kv_blocks;
  int common_keys = 0;  // leading keys that lie where those of the decode before it do
};

// In the order of their block tables, so that those with a common prefix are neighbours.
std::vector<Decode> SortedDecodes(const HostAttentionBatch& batch) {
  std::vector<Decode> decodes;
  for (const AttentionSequence& sequence : batch.sequences) {
    if (sequence.num_queries != 1) continue;
    const int kv_blocks = 1 + (sequence.num_keys - 1) / batch.block_size;
    decodes.push_back({{sequence.first_query, sequence.num_keys, sequence.first_block},
                       batch.block_table.subspan(sequence.first_block, kv_blocks)});
  }
  std::ranges::stable_sort(decodes, std::ranges::lexicographical_compare, &Decode::kv_blocks);
  for (size_t i = 1; i < decodes.size(); ++i) {
    const Decode& before = decodes[i - 1];
    const int64_t kv_blocks = std::ranges::mismatch(before.kv_blocks, decodes[i].kv_blocks).in1 -
                              before.kv_blocks.begin();
    decodes[i].common_keys = static_cast<int>(std::min<int64_t>(
        {kv_blocks * batch.block_size, before.member.num_keys, decodes[i].member.num_keys}));
  }
  return decodes;
}

// Gives the decodes of several spans a slot for each, while there are slots and spare items. The
// longest come first, since one block walks all the spans of a decode that gets none.
void AssignSlots(std::span<Decode> decodes, int slots, int spare_items) {
  std::vector<DecodeMember*> members;
  members.reserve(decodes.size());
  for (Decode& decode : decodes) members.push_back(&decode.member);
  std::ranges::stable_sort(members, std::greater(), &DecodeMember::num_keys);
  int next = 0;
  for (DecodeMember* member : members) {
    const int spans = CeilDiv(member->num_keys, kKeySpan);
    if (spans == 1 || next + spans > slots || spans - 1 > spare_items) continue;
    member->first_slot = next;
    next += spans;
    spare_items -= spans - 1;
  }
}

// A block takes three times as long for a tile that it shares, and may have to merge the spans of
// all its members. That pays once the GPU is kept waiting by its reads. Until then it is faster to
// have more blocks, whose common keys come from L2.
int MaxMembers(std::span<const Decode> decodes, int room, int blocks_per_item,
               int multiprocessors) {
  constexpr int64_t kBusyTiles = 48;  // for each SM
  int64_t tiles = 0;
  for (const Decode& decode : decodes) tiles += CeilDiv(decode.member.num_keys, kKeyTile);
  const int64_t load = tiles * blocks_per_item / (kBusyTiles * multiprocessors);
  if (multiprocessors == 1 || load >= 2) return room;  // Checks assume one, to reach all paths.
  return load == 1 ? CeilDiv(room, 2) : 1;
}

class PlanBuilder {
 public:
  explicit PlanBuilder(int max_members) : max_members_(max_members) {}

  // Adds the member's keys from `first_key` to `end_key`. It joins the last item if that saves
  // reading half of them. Its keys below `common_keys` lie where those of that item's last member
  // do.
  void Add(const DecodeMember& member, int first_key, int end_key, int common_keys) {
    const auto index = static_cast<int32_t>(plan_.members.size());
    plan_.members.push_back(member);
    DecodeItem alone{index, 1, first_key, first_key, end_key, 0, member};
    alone.tiles = TilesOf(alone);
    if (common_keys >= first_key + kKeyTile && CanGrow(plan_.items.back(), alone)) {
      DecodeItem& last = plan_.items.back();
      DecodeItem grown = last;
      grown.shared_end = std::min(common_keys / kKeyTile * kKeyTile,
                                  grown.members > 1 ? grown.shared_end : end_key);
      ++grown.members;
      grown.tiles = TilesOf(grown);
      if (grown.tiles <= std::min(kMaxGroupTiles, last.tiles + alone.tiles / 2)) {
        last = grown;
        return;
      }
    }
    plan_.items.push_back(alone);
  }

  DecodePlan Finish() && {
    std::ranges::stable_sort(plan_.items, std::greater(), &DecodeItem::tiles);
    return std::move(plan_);
  }

 private:
  int TilesOf(const DecodeItem& item) const {
    int tiles = (item.shared_end - item.first_key) / kKeyTile;
    for (const DecodeMember& member :
         std::span(plan_.members).subspan(item.first_member, item.members)) {
      tiles += CeilDiv(std::min(member.num_keys, item.end_key) - item.shared_end, kKeyTile);
    }
    return tiles;
  }

  bool CanGrow(const DecodeItem& item, const DecodeItem& other) const {
    return item.members < max_members_ && item.end_key == item.first_key + kKeySpan &&
           other.end_key == item.end_key;
  }

  const int max_members_;
  DecodePlan plan_;
};

}  // namespace

DecodePlan PlanDecodes(const HostAttentionBatch& batch, const Workspace& workspace,
                       int multiprocessors) {
  const int blocks_per_item = BlocksPerItem(batch.heads, batch.kv_heads);
  const int head_dim = batch.head_dim > 0 ? batch.head_dim : kMaxHeadDim;
  std::vector<Decode> decodes = SortedDecodes(batch);
  const auto capacity = static_cast<int>((workspace.plan_bytes - sizeof(DecodePlanHeader)) /
                                         (sizeof(DecodeItem) + sizeof(DecodeMember)));
  if (std::ssize(decodes) > capacity) return {};
  AssignSlots(decodes,
              std::min(SpanSlots(workspace, batch.heads, SlotDim(head_dim)),
                       kSlotCounters / blocks_per_item),
              capacity - static_cast<int>(decodes.size()));

  const int room = DecodeRows(head_dim) / std::min(batch.heads / batch.kv_heads, kDecodeHeads);
  PlanBuilder builder(MaxMembers(decodes, room, blocks_per_item, multiprocessors));
  for (int key = 0; !decodes.empty(); key += kKeySpan) {
    // Those that go on to the next span move to the front. What one of them has in common with the
    // one before it is the least of what all between them had.
    auto going_on = decodes.begin();
    int common_keys = INT_MAX;
    for (const Decode decode : decodes) {
      const DecodeMember& member = decode.member;
      const bool split = member.first_slot != kNoSlot;
      const int end_key = split ? key + kKeySpan : CeilDiv(member.num_keys, kKeySpan) * kKeySpan;
      builder.Add(member, key, end_key, decode.common_keys);
      common_keys = std::min(common_keys, decode.common_keys);
      if (end_key < member.num_keys) {
        *going_on++ = {member, decode.kv_blocks, std::exchange(common_keys, INT_MAX)};
      }
    }
    decodes.erase(going_on, decodes.end());
  }
  return std::move(builder).Finish();
}

std::vector<std::byte> DecodePlan::Bytes() const {
  const DecodePlanHeader header{static_cast<int32_t>(items.size())};
  std::vector<std::byte> bytes;
  for (const std::span<const std::byte> part :
       {as_bytes(std::span(&header, 1)), as_bytes(std::span(items)),
        as_bytes(std::span(members))}) {
    bytes.insert(bytes.end(), part.begin(), part.end());
  }
  return bytes;
}

}  // namespace lockstep::cuda
