#include "runtime/cache/sliding_window_group.h"

#include <algorithm>

namespace lockstep {
namespace {

// To this pool, the main one's ids are a caller's. They all have the top bit.
PrefixId ScopeOf(PrefixId prefix) { return prefix & ~(PrefixId{1} << 63); }

}  // namespace

std::optional<PagePool::Hit> WindowPages::Find(PrefixId prefix) const {
  return pool_.Find(ScopeOf(prefix), {});
}

void WindowPages::Keep(int32_t page, PrefixId prefix) { pool_.Publish(page, ScopeOf(prefix), {}); }

int WindowPages::Usable(std::span<const PagePool::Hit> prefix) const {
  int end = static_cast<int>(prefix.size());
  for (int page = end - 1; page >= std::max(end - behind_, 0); --page) {
    if (!Find(prefix[page].prefix)) end = page;
  }
  return end;
}

void WindowPages::Begin(Holding& holding, std::span<const PagePool::Hit> prefix,
                        std::array<int, 2> marks) {
  if (!exist()) return;
  holding.marks = marks;
  holding.first = std::max(static_cast<int>(prefix.size()) - behind_, 0);
  holding.pages.assign(holding.first, 0);
  for (const PagePool::Hit& hit : prefix.subspan(holding.first)) {
    holding.pages.push_back(Find(hit.prefix).value_or(PagePool::Hit()).page);
    pool_.Hold(holding.pages.back());
    holding.full.push_back(hit.prefix);
  }
}

void WindowPages::Extend(Holding& holding, int pages) {
  while (exist() && std::ssize(holding.pages) < pages) holding.pages.push_back(pool_.Take());
}

void WindowPages::Fill(Holding& holding, PrefixId prefix) {
  if (!exist()) return;
  const int page = holding.first + static_cast<int>(holding.full.size());
  holding.full.push_back(prefix);
  const auto needs_it = [&](int mark) { return page < mark && page >= mark - behind_; };
  if (std::ranges::any_of(holding.marks, needs_it)) Keep(holding.pages[page], prefix);
}

void WindowPages::Slide(Holding& holding, int current) {
  for (; holding.first < current - behind_; ++holding.first) {
    pool_.Release(holding.pages[holding.first]);
    holding.full.pop_front();
  }
}

void WindowPages::End(Holding& holding) {
  for (int i = 0; holding.first + i < std::ssize(holding.pages); ++i) {
    const int32_t page = holding.pages[holding.first + i];
    if (i < std::ssize(holding.full)) Keep(page, holding.full[i]);
    pool_.Release(page);
  }
  holding.pages.clear();
  holding.full.clear();
  holding.first = 0;
}

}  // namespace lockstep
