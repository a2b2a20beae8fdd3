#include "runtime/cache/block_pool.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace lockstep {
namespace {

// An id is this bit, 31 bits of page and 32 of generation.
constexpr PrefixId kOwnId = PrefixId{1} << 63;

}  // namespace

bool PagePool::Order::operator()(const KeyView& a, const KeyView& b) const {
  if (a.first != b.first) return a.first < b.first;
  return std::ranges::lexicographical_compare(a.second, b.second);
}

int32_t PagePool::Take() {
  LS_CHECK(available() > 0);
  int32_t page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(pages_) < size_) {
    page = static_cast<int32_t>(pages_.size());
    pages_.emplace_back();
  } else {
    page = cached_.front();
    cached_.pop_front();
    Unpublish(pages_[page]);
    ++evictions_;
  }
  pages_[page].holders = 1;
  return page;
}

void PagePool::Hold(int32_t page) {
  if (pages_[page].holders++ == 0) cached_.erase(pages_[page].place);
}

void PagePool::Release(int32_t page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].published) {
    pages_[page].place = cached_.insert(cached_.end(), page);
  } else {
    free_.push_back(page);
  }
}

std::optional<PagePool::Hit> PagePool::Find(PrefixId parent,
                                            std::span<const int32_t> tokens) const {
  const auto matches = [&](int32_t page) {
    return pages_[page].parent == parent &&
           std::ranges::mismatch(tokens, pages_[page].tokens).in1 == tokens.end();
  };
  if (const std::optional<int32_t> child = ChildOf(parent); child && matches(*child)) {
    return Hit{*child, IdOf(*child)};
  }
  const auto branch = branches_.lower_bound(KeyView(parent, tokens));
  if (branch == branches_.end() || !matches(branch->second)) return std::nullopt;
  return Hit{branch->second, IdOf(branch->second)};
}

PrefixId PagePool::Publish(int32_t page, PrefixId parent, std::span<const int32_t> tokens) {
  if (const std::optional<Hit> twin = Find(parent, tokens)) return twin->prefix;
  Page& state = pages_[page];
  Unpublish(state);
  if (const std::optional<int32_t> above = PageOf(parent); above && !ChildOf(parent)) {
    pages_[*above].child = page;
  } else {
    state.branch = branches_.emplace(Key(parent, {tokens.begin(), tokens.end()}), page).first;
  }
  state.published = true;
  state.parent = parent;
  state.tokens.assign(tokens.begin(), tokens.end());
  return IdOf(page);
}

void PagePool::Forget() {
  for (Page& page : pages_) Unpublish(page);
  free_.insert(free_.end(), cached_.begin(), cached_.end());
  cached_.clear();
}

PrefixId PagePool::IdOf(int32_t page) const {
  return kOwnId | static_cast<PrefixId>(page) << 32 | pages_[page].generation;
}

std::optional<int32_t> PagePool::PageOf(PrefixId id) const {
  const auto page = static_cast<int32_t>((id & ~kOwnId) >> 32);
  return id >= kOwnId && IdOf(page) == id ? std::optional(page) : std::nullopt;
}

std::optional<int32_t> PagePool::ChildOf(PrefixId parent) const {
  const std::optional<int32_t> above = PageOf(parent);
  const std::optional<int32_t> child = above ? pages_[*above].child : std::nullopt;
  return child && pages_[*child].published && pages_[*child].parent == parent ? child
                                                                              : std::nullopt;
}

void PagePool::Unpublish(Page& page) {
  if (page.branch) branches_.erase(*page.branch);
  page.branch.reset();
  page.generation += std::exchange(page.published, false) ? 1 : 0;
}

}  // namespace lockstep
