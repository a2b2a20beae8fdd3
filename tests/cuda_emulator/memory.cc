#include "tests/cuda_emulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/check.h"

namespace lockstep::emulator {
namespace {

constexpr size_t kPoisonFileBytes = 4 << 20;

size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
size_t PageSize() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// Private mappings of this file are poisoned memory that is copied only when written.
int PoisonFile() {
  static const int file = [] {
    const int made = memfd_create("poison", MFD_CLOEXEC);
    const std::vector<unsigned char> poison(kPoisonFileBytes, kPoison);
    LS_CHECK(write(made, poison.data(), poison.size()) == std::ssize(poison));
    return made;
  }();
  return file;
}

}  // namespace

GuardedPages::GuardedPages(size_t bytes) : size_(RoundUp(bytes, PageSize())) {
  void* reserved = mmap(nullptr, size_ + 2 * PageSize(), PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  LS_CHECK(reserved != MAP_FAILED);
  begin_ = static_cast<char*>(reserved) + PageSize();
  for (size_t done = 0; done < size_; done += kPoisonFileBytes) {
    LS_CHECK(mmap(begin_ + done, std::min(kPoisonFileBytes, size_ - done), PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_FIXED, PoisonFile(), 0) != MAP_FAILED);
  }
}

GuardedPages::~GuardedPages() { munmap(begin_ - PageSize(), size_ + 2 * PageSize()); }

char* GuardedPages::Tail(size_t bytes, size_t alignment) const {
  return end() - RoundUp(bytes, alignment);
}

void GuardedPages::SetAccessible(bool accessible) const {
  LS_CHECK(mprotect(begin_, size_, accessible ? PROT_READ | PROT_WRITE : PROT_NONE) == 0);
}

void* GlobalMemory::Allocate(size_t bytes) {
  if (bytes > free_) return nullptr;
  free_ -= bytes;
  auto pages = std::make_unique<GuardedPages>(bytes);
  pages->SetAccessible(false);
  char* memory = pages->Tail(bytes, /*alignment=*/64);
  allocations_[memory] = {std::move(pages), bytes};
  return memory;
}

bool GlobalMemory::Free(void* memory) {
  const auto node = allocations_.extract(static_cast<char*>(memory));
  LS_CHECK(!node.empty());
  const auto& [pages, bytes] = node.mapped();
  free_ += bytes;
  pages->SetAccessible(true);
  return std::all_of(static_cast<char*>(memory) + bytes, pages->end(),
                     [](unsigned char byte) { return byte == kPoison; });
}

bool GlobalMemory::Holds(const void* memory, size_t bytes) const {
  const char* first = static_cast<const char*>(memory);
  const auto after = allocations_.upper_bound(first);
  if (after == allocations_.begin()) return false;
  const auto& [start, allocation] = *std::prev(after);
  return first + bytes <= start + allocation.bytes;
}

void GlobalMemory::SetOpen(bool open) {
  for (const auto& [start, allocation] : allocations_) allocation.pages->SetAccessible(open);
}

void GlobalMemory::SetOpen(const void* memory, bool open) {
  std::prev(allocations_.upper_bound(static_cast<const char*>(memory)))
      ->second.pages->SetAccessible(open);
}

}  // namespace lockstep::emulator
