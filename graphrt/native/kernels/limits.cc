#include "kernels/limits.h"

#include <algorithm>
#include <chrono>

#include "base/memory.h"
#include "base/simd.h"
#include "base/threads.h"

namespace graphrt {

double measure_peak() {
  constexpr Index kSums = 12, kRounds = 100'000, kTasks = 64;
  static volatile float opaque = 0.5f;
  const auto start = std::chrono::steady_clock::now();
  parallel_for(kTasks * thread_count(), 1e9, [](Index) {
    Vec sums[kSums];
    UNROLL
    for (Vec& sum : sums) sum = splat(opaque);
    const Vec factor = splat(opaque);
    for (Index round = 0; round < kRounds; round++) {
      UNROLL
      for (Vec& sum : sums) sum = sum * factor + factor;
    }
    UNROLL
    for (const Vec& sum : sums) [[maybe_unused]]
      volatile float kept = sum_lanes(sum);
  });
  const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
  return 2.0 * kLanes * kSums * kRounds * kTasks * thread_count() / taken.count();
}

// Each thread reads from four places at once, which is fastest.
double measure_bandwidth() {
  constexpr Index kStream = (1 << 18) + 272, kStreams = 4, kTasks = 128, kRounds = 20;
  const Buffer memory(kTasks * kStreams * kStream);
  std::fill_n(memory.data(), kTasks * kStreams * kStream, 1.f);
  double best = 0;
  for (Index round = 0; round < kRounds; round++) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(kTasks, 1e9, [&](Index task) {
      Vec sums[kStreams] = {};
      for (Index i = 0; i < kStream; i += kLanes) {
        UNROLL
        for (Index at = 0; at < kStreams; at++) sums[at] += load(memory.data() + (task * kStreams + at) * kStream + i);
      }
      [[maybe_unused]] volatile float kept = sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    });
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, 4 * kTasks * kStreams * kStream / taken.count());
  }
  return best;
}

}  // namespace graphrt
