#include "base/memory.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>
#include <set>

#include "base/system.h"

namespace graphrt {
namespace {

#if defined(__SANITIZE_ADDRESS__)  // It must see every block's true end.
constexpr size_t kSmallest = SIZE_MAX;
constexpr size_t kSlack = 0;
#else
constexpr size_t kSmallest = 4096;  // malloc is good at less.
constexpr size_t kSlack = 64;
#endif
constexpr size_t kLine = 64, kSmallHeader = 16, kRegion = 256 << 20, kTooLarge = size_t{1} << 46;
constexpr size_t kMostIdle = size_t{2} << 30;  // Beyond this, a block's pages go back to the system when it is freed.

// Best fit over large mappings, with neighbours merged when they are freed. Whatever the sequence of shapes, the
// pages that were ever touched stay close to the most that were needed at once.
class Arena {
 public:
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

  char* take(size_t bytes) {
    std::lock_guard lock(mutex_);
    auto fit = by_size_.lower_bound({bytes, nullptr});
    if (fit == by_size_.end()) {
      if (!map_region(bytes)) return nullptr;
      fit = by_size_.lower_bound({bytes, nullptr});
    }
    const auto [size, start] = *fit;
    erase(start, size);
    if (size > bytes) insert(start + bytes, size - bytes);
    idle_ -= std::min(idle_, bytes);
    return start;
  }

  void give(char* start, size_t bytes) {
    std::lock_guard lock(mutex_);
    if (auto next = by_start_.find(start + bytes); next != by_start_.end()) {
      const size_t more = next->second;
      erase(start + bytes, more);
      merge_with_previous(start, bytes + more);
    } else {
      merge_with_previous(start, bytes);
    }
    if ((idle_ += bytes) > kMostIdle) discard_idle_pages();
  }

  void trim() {
    std::lock_guard lock(mutex_);
    discard_idle_pages();
  }

 private:
  bool map_region(size_t bytes) {
    const size_t size = std::max<size_t>(kRegion, round_up(bytes, kHugePage));
    char* region = map_pages(size);
    if (!region) return false;
    prefer_huge_pages(region, size);
    insert(region, size);
    return true;
  }

  void merge_with_previous(char* start, size_t bytes) {
    if (auto after = by_start_.lower_bound(start); after != by_start_.begin()) {
      if (const auto [previous, size] = *std::prev(after); previous + size == start) {
        erase(previous, size);
        return insert(previous, size + bytes);
      }
    }
    insert(start, bytes);
  }

  void discard_idle_pages() {
    for (const auto& [start, size] : by_start_) {
      const auto at = reinterpret_cast<uintptr_t>(start);
      const uintptr_t first = round_up(at, kHugePage), last = (at + size) / kHugePage * kHugePage;
      if (first < last) discard_pages(start + (first - at), last - first);
    }
    idle_ = 0;
  }

  void insert(char* start, size_t size) {
    by_start_.emplace(start, size);
    by_size_.emplace(size, start);
  }

  void erase(char* start, size_t size) {
    by_start_.erase(start);
    by_size_.erase({size, start});
  }

  std::mutex mutex_;
  std::map<char*, size_t> by_start_;  // The free ranges, twice.
  std::set<std::pair<size_t, char*>> by_size_;
  size_t idle_ = 0;  // Freed since the last discard, and not taken again.
};

// Made as the module loads, so before any fork, and never destroyed, since arrays may outlive static destructors.
Arena* const arena = [] {
  around_forks([] { arena->lock(); }, [] { arena->unlock(); }, [] { arena->unlock(); });
  return new Arena;
}();

// A block's size is stored just before it.
size_t& size_of(void* block) { return static_cast<size_t*>(block)[-1]; }
size_t span_of(size_t bytes) { return round_up(bytes, kLine) + kLine; }

}  // namespace

void* allocate(size_t bytes) noexcept {
  if (bytes >= kTooLarge) return nullptr;
  const bool small = bytes < kSmallest;
  char* start = small ? static_cast<char*>(std::malloc(bytes + kSmallHeader)) : arena->take(span_of(bytes));
  if (!start) return nullptr;
  void* block = start + (small ? kSmallHeader : kLine);
  size_of(block) = bytes;
  return block;
}

void* reallocate(void* block, size_t bytes) noexcept {
  void* moved = allocate(bytes);
  if (moved && block) {
    std::memcpy(moved, block, std::min(bytes, size_of(block)));
    release(block);
  }
  return moved;
}

void release(void* block) noexcept {
  if (!block) return;
  if (size_of(block) < kSmallest) return std::free(static_cast<char*>(block) - kSmallHeader);
  arena->give(static_cast<char*>(block) - kLine, span_of(size_of(block)));
}

void trim() noexcept { arena->trim(); }

Buffer::Buffer(Index count, Index itemsize) {
  if (count < 0 || static_cast<size_t>(count) >= kTooLarge) throw std::bad_alloc();
  block_.reset(allocate(count * itemsize + kSlack));
  if (!block_) throw std::bad_alloc();
  const auto at = reinterpret_cast<uintptr_t>(block_.get());
  start_ = static_cast<char*>(block_.get()) + (kSlack ? -at % kLine : 0);
}

}  // namespace graphrt
