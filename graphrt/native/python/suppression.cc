// Non-maximum suppression.
#include "kernels/suppression.h"

#include <cmath>

#include "python/arrays.h"
#include "python/module.h"

namespace graphrt {
namespace {

// Rows of (image, class, box), as int32. `boxes` is [batch, classes, n, 4], or has 1 in place of the classes.
nb::object survivors(nb::handle box_array, nb::handle score_array, int form, float floor, double overlap, double eta,
                     Index candidates, Index most) {
  const auto given = floats(box_array), scores = floats(score_array);
  if (!given || !scores || given->rank() != 4 || scores->rank() != 3 || scores->size() > kLargest) return declined();
  if (given->shape[0] != scores->shape[0] || given->shape[2] != scores->shape[2] || given->shape[3] != 4) {
    return declined();
  }
  const auto boxes = broadcast_to(*given, {scores->shape[0], scores->shape[1], scores->shape[2], 4});
  if (!boxes || form < 0 || form > 3 || candidates < 0 || most < 0 || std::isnan(overlap)) return declined();
  std::optional<std::vector<Survivor>> found;
  const Suppression rule{BoxForm{form}, floor, overlap, eta, candidates, most};
  unlocked(scores->size(), [&] { found = suppress(*boxes, *scores, rule); });
  if (!found) return declined();
  const Result rows({std::ssize(*found), 3}, {0, 1}, Type::kInt32);
  std::copy(found->begin(), found->end(), reinterpret_cast<Survivor*>(rows.data));
  return rows.array;
}

}  // namespace

void define_suppression(nb::module_& module) { module.def("survivors", survivors); }

}  // namespace graphrt
