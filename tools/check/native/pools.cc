// The thread pool and the memory pool under many callers at once, for
// ThreadSanitizer. Usage: pools ROUNDS
//
// Tasks write plain memory that their caller then reads, so a missing ordering
// in either pool is reported as a race.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/memory.h"
#include "base/threads.h"

using namespace graphrt;

namespace {

constexpr double kDear = 1e9; // Cycles: such a job is always shared.

void expect(bool holds, const char *what) {
  if (holds)
    return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

void every_task_runs_once(Index count) {
  const Buffer visits(2 * count, sizeof(Index));
  Index *const first = visits.data<Index>();
  std::fill_n(first, 2 * count, 0);
  parallel_for(count, kDear, [&](Index i) {
    thread_local Scratch<char> scratch;
    std::memset(scratch.reserve(64 * i + 1), 1, 64 * i + 1);
    parallel_for(2, kDear, [&](Index j) { first[2 * i + j]++; });
    if (i % 8 == 0)
      std::this_thread::yield(); // Else, on few cores, the caller is done
                                 // before a helper begins.
  });
  expect(std::count(first, first + 2 * count, 1) == 2 * count,
         "every task runs once");
}

void every_item_is_claimed_once(Index count, Index most, Index least) {
  std::vector<int> visits(count);
  share_out(count, kDear, [&](Claims &claims) {
    while (const Range items = claims.take(most, least)) {
      expect(items.first / most == (items.last - 1) / most,
             "a claim passes no multiple of its limit");
      for (Index i = items.first; i < items.last; i++)
        visits[i]++;
      std::this_thread::yield();
    }
  });
  expect(std::count(visits.begin(), visits.end(), 1) == count,
         "every item is claimed once");
}

void an_exception_reaches_the_caller(Index count) {
  try {
    parallel_for(count, kDear, [&](Index i) {
      std::this_thread::yield();
      if (i % 3 == 0)
        throw std::out_of_range("task");
    });
  } catch (const std::out_of_range &) {
    return;
  }
  expect(false, "an exception reaches the caller");
}

// Each block is filled by one thread, and grown, checked and freed by the next.
void blocks_change_hands(size_t bytes) {
  static std::mutex mutex;
  static std::pair<char *, size_t> waiting;
  std::pair mine(static_cast<char *>(allocate(bytes)), bytes);
  std::memset(mine.first, static_cast<char>(bytes), bytes);
  {
    std::lock_guard lock(mutex);
    std::swap(mine, waiting);
  }
  char *grown = static_cast<char *>(reallocate(mine.first, 2 * mine.second));
  const size_t intact =
      std::count(grown, grown + mine.second, static_cast<char>(mine.second));
  expect(intact == mine.second, "a block keeps its bytes");
  release(grown);
}

void call(int seed, int rounds) {
  std::mt19937 random(seed);
  for (int round = 0; round < rounds; round++) {
    use_threads(random() % 7);
    every_task_runs_once(1 + random() % 100);
    every_item_is_claimed_once(1 + random() % 200, 1 + random() % 9,
                               1 + random() % 3);
    blocks_change_hands(random() % 20000);
    if (random() % 8 == 0)
      an_exception_reaches_the_caller(1 + random() % 20);
    if (random() % 16 == 0)
      rest_soon();
    if (random() % 32 == 0)
      trim();
    if (random() % 32 == 0)
      set_default_threads(1 + random() % 4);
    if (random() % 16 == 0)
      std::this_thread::sleep_for(
          std::chrono::milliseconds(3)); // Helpers fall asleep.
  }
}

} // namespace

int main(int, char **arguments) {
  const int rounds = std::atoi(arguments[1]);
  for (int callers : {1, 2, 4}) {
    std::vector<std::jthread> threads;
    for (int seed = 0; seed < callers; seed++)
      threads.emplace_back(call, 10 * callers + seed, rounds);
  }
  std::printf("The pools served 1, 2 and 4 callers for %d rounds each.\n",
              rounds);
}
