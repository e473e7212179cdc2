#include "python/module.h"

#include "base/memory.h"
#include "base/threads.h"
#include "kernels/limits.h"
#include "python/arrays.h"

namespace graphrt {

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
  define_suppression(module);
}

}  // namespace graphrt
