// Tree ensembles. Their tables are checked here again, whatever the program's verifier has done.
#include "kernels/trees.h"

#include "python/arrays.h"
#include "python/module.h"

namespace graphrt {
namespace {

template <class Item>
std::span<const Item> table(nb::handle array) {
  const auto x = items(array);
  require(x && x->itemsize == sizeof(Item) && is_dense(*x, row_major(x->rank())),
          "A table is empty, not dense, or of the wrong dtype.");
  return {reinterpret_cast<const Item*>(x->data), static_cast<size_t>(x->size())};
}

template <class Real>
void build(Forest<Real>* self, nb::handle roots, nb::handle features, nb::handle tests, nb::handle thresholds,
           nb::handle missing, nb::handle children, nb::handle leaves, nb::handle columns, Index targets,
           int aggregate) {
  const ForestTables<Real> tables{table<int32_t>(roots),   table<int32_t>(features), table<uint8_t>(tests),
                                  table<Real>(thresholds), table<uint8_t>(missing),  table<int32_t>(children),
                                  table<Real>(leaves),     table<int32_t>(columns),  targets};
  require(tables.is_sound(), "The trees are too large, or have an index out of range or a cycle.");
  require(0 <= aggregate && aggregate <= 2, "The aggregate is 0 to 2.");
  new (self) Forest<Real>(tables, Aggregate{aggregate});
}

template <class Real>
nb::object predicted(const Forest<Real>& forest, nb::handle array) {
  const auto x = items(array);
  if (!x || x->itemsize != sizeof(Real) || x->rank() != 2 || x->shape[1] < forest.features()) return declined();
  const Result y({x->shape[0], forest.targets()}, {0, 1}, array);
  unlocked(10.0 * x->shape[0] * forest.trees(), [&] { forest.predict(*x, reinterpret_cast<Real*>(y.data)); });
  return y.array;
}

template <class Real>
void define_forest(nb::module_& module, const char* name) {
  nb::class_<Forest<Real>>(module, name).def("__init__", build<Real>).def("run", predicted<Real>);
}

}  // namespace

void define_trees(nb::module_& module) {
  define_forest<float>(module, "Forest32");
  define_forest<double>(module, "Forest64");
}

}  // namespace graphrt
