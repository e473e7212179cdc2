// The thread pool. The caller works too; its helpers spin briefly between jobs, and then sleep.
#pragma once

#include "base/index.h"

namespace graphrt {

constexpr int kMostThreads = 256;

// How many threads work on this thread's jobs. 0 stands for the default.
void use_threads(int count);
void set_default_threads(int count);

// How many threads a job started here would get: 1 inside another job.
int thread_count();

// Other threads are about to need the cores, so until the next job the helpers give way to them.
void rest_soon();

// A job of fewer cycles than this is done before a helper has begun.
constexpr double kWorthSharing = 12e3;

struct Range {
  Index first = 0, last = 0;

  explicit operator bool() const { return first < last; }
};

// How one thread comes by its part of a job's items. It starts on a stretch of its own, so that it meets the same data
// from layer to layer. When that is done, it takes over the second half of what another thread has left.
struct Claims {
  // The next items, or none when the job is done. They never pass a multiple of `most`. Towards the end of a stretch
  // they become fewer, down to `least`, so that all threads finish together.
  Range take(Index most = 1, Index least = 1);

  Index next, count;  // For a thread that works alone.
  int seat = -1;
};

void run_job(Index count, void (*work)(const void*, Claims&), const void* context);

// Call `work(claims)` on each thread, for `count` items. `cycles` is a rough guess of what all of them cost together.
//
// The caller works alone if they are cheap, if it is inside a job itself, or if the pool is serving another caller.
template <class Work>
void share_out(Index count, double cycles, const Work& work) {
  if (count > 1 && cycles >= kWorthSharing && thread_count() > 1) {
    return run_job(
        count, [](const void* context, Claims& claims) { (*static_cast<const Work*>(context))(claims); }, &work);
  }
  Claims all{0, count};
  work(all);
}

// `share_out` with `task(i)` for each item.
template <class Task>
void parallel_for(Index count, double cycles, const Task& task) {
  share_out(count, cycles, [&](Claims& claims) {
    while (const Range range = claims.take()) task(range.first);
  });
}

// `parallel_for` with `task(first, last)` for stretches of items, each of which costs `cycles`.
template <class Task>
void parallel_ranges(Index count, double cycles, const Task& task) {
  const Index step = 1 + static_cast<Index>(4e3 / (cycles + 1));
  parallel_for(ceil_div(count, step), count * cycles,
               [&](Index i) { task(i * step, count - i * step < step ? count : (i + 1) * step); });
}

// For tasks that call `parallel_for` themselves: many are shared out whole, and few are each split up in turn.
template <class Task>
void parallel_outer(Index count, double cycles, const Task& task) {
  const Index threads = thread_count();
  parallel_for(count, count >= 4 * threads || count % threads == 0 ? cycles : 0, task);
}

}  // namespace graphrt
