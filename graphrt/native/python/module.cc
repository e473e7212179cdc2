#include "python/module.h"

#include <chrono>

#include "base/memory.h"
#include "base/threads.h"
#include "python/arrays.h"

namespace graphrt {
namespace {

// The GFLOP/s of all threads on nothing but multiply-adds.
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

// The GB/s at which all threads read memory that no cache holds. Each reads from four places at once, which is fastest.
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

void define_all(nb::module_& module) {
  import_numpy();
  nb::set_leak_warnings(false);  // Models that live until the interpreter exits are no leak.
  module.def("use_pool", use_pool);
  module.def("trim_pool", [] { trim(); });
  module.def("use_threads", use_threads);
  module.def("set_default_threads", set_default_threads);
  module.def("measure_peak", measure_peak);
#if defined(GRAPHRT_XLA)
  define_xla_handlers(module);
#endif
  module.def("measure_bandwidth", measure_bandwidth);
  define_chain(module);
  define_halves(module);
  define_products(module);
  define_convolutions(module);
  define_integers(module);
  define_blocks(module);
  define_decoding(module);
  define_moves(module);
  define_views(module);
  define_reductions(module);
  define_recurrences(module);
  define_trees(module);
}

}  // namespace
}  // namespace graphrt

#define EXPANDED_MODULE(name, variable) NB_MODULE(name, variable)
EXPANDED_MODULE(GRAPHRT_MODULE, module) { graphrt::define_all(module); }
