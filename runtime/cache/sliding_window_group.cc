#include "runtime/cache/sliding_window_group.h"

#include <algorithm>

namespace lockstep {
namespace {

// To this pool, the main one's ids are a caller's. They all have the top bit.
PrefixId ScopeOf(PrefixId prefix) { return prefix & ~(PrefixId{1} << 63); }

}  // namespace

std::optional<BlockPool::Hit> WindowBlocks::Find(PrefixId prefix) const {
  return pool_.Find(ScopeOf(prefix), {});
}

void WindowBlocks::Keep(int32_t block, PrefixId prefix) {
  pool_.Publish(block, ScopeOf(prefix), {});
}

int WindowBlocks::Usable(std::span<const BlockPool::Hit> prefix) const {
  int end = static_cast<int>(prefix.size());
  for (int block = end - 1; block >= std::max(end - behind_, 0); --block) {
    if (!Find(prefix[block].prefix)) end = block;
  }
  return end;
}

void WindowBlocks::Begin(Holding& holding, std::span<const BlockPool::Hit> prefix,
                         std::array<int, 2> marks) {
  if (!exist()) return;
  holding.marks = marks;
  holding.first = std::max(static_cast<int>(prefix.size()) - behind_, 0);
  holding.blocks.assign(holding.first, 0);
  for (const BlockPool::Hit& hit : prefix.subspan(holding.first)) {
    holding.blocks.push_back(Find(hit.prefix).value_or(BlockPool::Hit()).block);
    pool_.Hold(holding.blocks.back());
    holding.full.push_back(hit.prefix);
  }
}

void WindowBlocks::Extend(Holding& holding, int blocks) {
  while (exist() && std::ssize(holding.blocks) < blocks) holding.blocks.push_back(pool_.Take());
}

void WindowBlocks::Fill(Holding& holding, PrefixId prefix) {
  if (!exist()) return;
  const int block = holding.first + static_cast<int>(holding.full.size());
  holding.full.push_back(prefix);
  const auto needs_it = [&](int mark) { return block < mark && block >= mark - behind_; };
  if (std::ranges::any_of(holding.marks, needs_it)) Keep(holding.blocks[block], prefix);
}

void WindowBlocks::Slide(Holding& holding, int current) {
  for (; holding.first < current - behind_; ++holding.first) {
    pool_.Release(holding.blocks[holding.first]);
    holding.full.pop_front();
  }
}

void WindowBlocks::End(Holding& holding) {
  for (int i = 0; holding.first + i < std::ssize(holding.blocks); ++i) {
    const int32_t block = holding.blocks[holding.first + i];
    if (i < std::ssize(holding.full)) Keep(block, holding.full[i]);
    pool_.Release(block);
  }
  holding.blocks.clear();
  holding.full.clear();
  holding.first = 0;
}

}  // namespace lockstep
