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

void run_job(Index count, void (*task)(const void*, Index), const void* context);

// Call `task(i)` for each i below `count`. `cycles` is a rough guess of what all of them cost together.
//
// The caller does them alone if they are cheap, if it is inside a task itself, or if the pool is serving another
// caller. Each thread starts on a stretch of its own, so that it meets the same data from layer to layer.
template <class Task>
void parallel_for(Index count, double cycles, const Task& task) {
  if (count > 1 && cycles >= kWorthSharing && thread_count() > 1) {
    return run_job(count, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); }, &task);
  }
  for (Index i = 0; i < count; i++) task(i);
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
