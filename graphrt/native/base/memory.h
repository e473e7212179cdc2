// The memory pool. Touching fresh pages costs more than most kernels, so freed ones are kept for the next value.
#pragma once

#include <cstddef>
#include <memory>

#include "base/index.h"

namespace graphrt {

// As malloc, realloc and free. A block of a page or more is aligned to a cache line.
void* allocate(size_t bytes) noexcept;
void* reallocate(void* block, size_t bytes) noexcept;
void release(void* block) noexcept;

// Give the system back the pages that hold nothing.
void trim() noexcept;

// Uninitialised items from the pool, aligned to a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index count, Index itemsize = 4);

  template <class T = float>
  T* data() const {
    return static_cast<T*>(start_);
  }

 private:
  struct Release {
    void operator()(void* block) const { release(block); }
  };
  std::unique_ptr<void, Release> block_;
  void* start_ = nullptr;
};

// Room that a thread keeps from task to task, and so in its own cache. Declare it thread_local.
template <class T>
class Scratch {
 public:
  T* reserve(Index count) {
    if (count > capacity_ || (kExact && count != capacity_)) {
      buffer_ = Buffer(count, sizeof(T));
      capacity_ = count;
    }
    return buffer_.data<T>();
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr bool kExact = true;
#else
  static constexpr bool kExact = false;
#endif
  Buffer buffer_;
  Index capacity_ = -1;
};

}  // namespace graphrt
