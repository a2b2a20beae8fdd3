#include "runtime/cache/block_pool.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace lockstep {
namespace {

// An id is this bit, 31 bits of block and 32 of generation.
constexpr PrefixId kOwnId = PrefixId{1} << 63;

}  // namespace

bool BlockPool::KeyOrder::operator()(const KeyView& a, const KeyView& b) const {
  if (a.first != b.first) return a.first < b.first;
  return std::ranges::lexicographical_compare(a.second, b.second);
}

int32_t BlockPool::Take() {
  LS_CHECK(available() > 0);
  int32_t block = 0;
  if (!free_.empty()) {
    block = free_.back();
    free_.pop_back();
  } else if (std::ssize(blocks_) < size_) {
    block = static_cast<int32_t>(blocks_.size());
    blocks_.emplace_back();
  } else {
    block = cached_.front();
    cached_.pop_front();
    Unpublish(blocks_[block]);
    ++evictions_;
  }
  blocks_[block].holders = 1;
  return block;
}

void BlockPool::Hold(int32_t block) {
  if (blocks_[block].holders++ == 0) cached_.erase(blocks_[block].place);
}

void BlockPool::Release(int32_t block) {
  if (--blocks_[block].holders > 0) return;
  if (blocks_[block].published) {
    blocks_[block].place = cached_.insert(cached_.end(), block);
  } else {
    free_.push_back(block);
  }
}

std::optional<BlockPool::Hit> BlockPool::Find(PrefixId parent,
                                              std::span<const int32_t> tokens) const {
  const auto matches = [&](int32_t block) {
    return blocks_[block].parent == parent &&
           std::ranges::mismatch(tokens, blocks_[block].tokens).in1 == tokens.end();
  };
  if (const std::optional<int32_t> child = ChildOf(parent); child && matches(*child)) {
    return Hit{*child, IdOf(*child)};
  }
  const auto branch = branches_.lower_bound(KeyView(parent, tokens));
  if (branch == branches_.end() || !matches(branch->second)) return std::nullopt;
  return Hit{branch->second, IdOf(branch->second)};
}

PrefixId BlockPool::Publish(int32_t block, PrefixId parent, std::span<const int32_t> tokens) {
  if (const std::optional<Hit> twin = Find(parent, tokens)) return twin->prefix;
  Block& state = blocks_[block];
  Unpublish(state);
  if (const std::optional<int32_t> above = BlockOf(parent); above && !ChildOf(parent)) {
    blocks_[*above].child = block;
  } else {
    state.branch = branches_.emplace(Key(parent, {tokens.begin(), tokens.end()}), block).first;
  }
  state.published = true;
  state.parent = parent;
  state.tokens.assign(tokens.begin(), tokens.end());
  return IdOf(block);
}

void BlockPool::Withdraw(int32_t block) {
  if (!blocks_[block].published) return;
  Hold(block);
  Unpublish(blocks_[block]);
  Release(block);
}

void BlockPool::Forget() {
  for (Block& block : blocks_) Unpublish(block);
  free_.insert(free_.end(), cached_.begin(), cached_.end());
  cached_.clear();
}

PrefixId BlockPool::IdOf(int32_t block) const {
  return kOwnId | static_cast<PrefixId>(block) << 32 | blocks_[block].generation;
}

std::optional<int32_t> BlockPool::BlockOf(PrefixId id) const {
  const auto block = static_cast<int32_t>((id & ~kOwnId) >> 32);
  return id >= kOwnId && IdOf(block) == id ? std::optional(block) : std::nullopt;
}

std::optional<int32_t> BlockPool::ChildOf(PrefixId parent) const {
  const std::optional<int32_t> above = BlockOf(parent);
  const std::optional<int32_t> child = above ? blocks_[*above].child : std::nullopt;
  return child && blocks_[*child].published && blocks_[*child].parent == parent ? child
                                                                                : std::nullopt;
}

void BlockPool::Unpublish(Block& block) {
  if (block.branch) branches_.erase(*block.branch);
  block.branch.reset();
  block.generation += std::exchange(block.published, false) ? 1 : 0;
}

}  // namespace lockstep
