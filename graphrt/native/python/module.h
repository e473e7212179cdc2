// Each family of kernels adds its entries to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace graphrt {

void define_all(nanobind::module_& module);

void define_chain(nanobind::module_& module);
void define_halves(nanobind::module_& module);
void define_products(nanobind::module_& module);
void define_convolutions(nanobind::module_& module);
void define_integers(nanobind::module_& module);
void define_blocks(nanobind::module_& module);
void define_decoding(nanobind::module_& module);
void define_moves(nanobind::module_& module);
void define_views(nanobind::module_& module);
void define_reductions(nanobind::module_& module);
void define_recurrences(nanobind::module_& module);
void define_trees(nanobind::module_& module);
void define_suppression(nanobind::module_& module);
void define_xla_handlers(nanobind::module_& module);

}  // namespace graphrt
