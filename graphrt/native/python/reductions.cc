// Reductions, pools, softmax and the normalisations.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "kernels/copy.h"
#include "kernels/norm.h"
#include "kernels/reduce.h"
#include "python/arrays.h"
#include "python/chain.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

// An order in which the `chosen` axes are neighbours: that of `x` if it is one, or else with those innermost.
Order with_neighbours(const Tensor& x, const Dims& chosen) {
  Order order = order_of(x);
  int runs = 0;
  bool inside = false;
  for (Index axis : order) {
    if (x.shape[axis] == 1) continue;
    runs += chosen[axis] && !inside;
    inside = chosen[axis];
  }
  for (Index axis : Order(order)) {
    if (runs > 1 && chosen[axis]) order = with_innermost(order, axis);
  }
  return order;
}

nb::object reduced(int reduction, const std::vector<Index>& axes, bool keepdims, nb::handle array) {
  const auto x = floats(array);
  if (!x || reduction < 0 || reduction > 2) return declined();
  Dims chosen = Dims::filled(x->rank(), 0);
  for (Index given : axes) {
    const auto axis = axis_within(given, x->rank());
    if (!axis) return declined();
    chosen[*axis] = 1;
  }
  const Order order = with_neighbours(*x, chosen);
  Folded folded{1, 1, 1};
  for (Index axis : order)
    (chosen[axis] ? folded.length : folded.length > 1 ? folded.inner : folded.outer) *= x->shape[axis];
  Dims shape, new_axis = chosen;
  Order new_order;
  for (int axis = 0; axis < x->rank(); axis++) {
    new_axis[axis] = shape.rank();
    if (keepdims || !chosen[axis]) shape.push(chosen[axis] ? 1 : x->shape[axis]);
  }
  for (Index axis : order) {
    if (keepdims || !chosen[axis]) new_order.push(new_axis[axis]);
  }
  const Result y(shape, new_order);
  unlocked(x->size(), [&] { reduce(dense(*x, order).floats(), folded, Reduction{reduction}, y.floats()); });
  return y.array;
}

// For each spatial axis: its kernel, stride, dilation, padding before, and number of outputs; and for a mean, how many
// elements each of those outputs averages.
nb::object pooled(int reduction, const std::vector<std::array<Index, 5>>& axes, const nb::tuple& counts,
                  nb::handle array) {
  static constexpr float kOne = 1;
  const bool is_mean = Reduction{reduction} == Reduction::kMean;
  const auto x = floats_or_pairs(array, 1, !is_mean);
  if (!x || axes.empty() || axes.size() > 3 || axes.size() + 2 != static_cast<size_t>(x->rank())) return declined();
  if (is_mean ? counts.size() != axes.size() : Reduction{reduction} != Reduction::kMax) return declined();
  Window window;
  std::array<const float*, 3> divisors{&kOne, &kOne, &kOne};
  Dims shape{x->shape[0], x->shape[1]};
  for (size_t i = 0, place = 3 - axes.size(); i < axes.size(); i++, place++) {
    const auto [kernel, stride, dilation, before, count] = axes[i];
    if (std::min({kernel, stride, dilation, count}) < 1 || before < -kLargest) return declined();
    if (std::max({kernel, stride, dilation, before, count}) > kLargest || kernel * dilation > kLargest)
      return declined();
    window[place] = {x->shape[2 + i], kernel, stride, dilation, before, count};
    if (is_mean && !(divisors[place] = optional_vector(counts[i], count).value_or(nullptr))) return declined();
    shape.push(count);
  }
  const Order order = channels_last(x->rank());
  const Result y(shape, order, array);
  unlocked(x->size(), [&] { pool(Image(in_words(*x, order)), window, Reduction{reduction}, divisors, y.floats()); });
  return y.array;
}

nb::object softmax_along(bool logarithm, Index given_axis, nb::handle array) {
  const auto x = floats(array);
  const auto axis = x ? axis_within(given_axis, x->rank()) : std::nullopt;
  if (!axis) return declined();
  const Order order = with_innermost(order_of(*x), *axis);
  const Index length = x->shape[*axis];
  const Result y(x->shape, order);
  unlocked(x->size(), [&] {
    (logarithm ? log_softmax : softmax)(dense(*x, order).floats(), x->size() / length, length, y.floats());
  });
  return y.array;
}

// `length` floats side by side, whose data is null for None.
std::optional<Held> as_row(nb::handle array, Index length) {
  if (array.is_none()) return Held();
  const auto row = floats(array);
  return row && row->shape == Dims{length} ? std::optional(dense(*row, {0})) : std::nullopt;
}

// Over the axes from `given_axis` on. `scale` and `bias` are flat, or None.
nb::object normalized(bool centre, Index given_axis, float epsilon, nb::handle array, nb::handle scale,
                      nb::handle bias) {
  const auto x = floats(array);
  const auto axis = x ? axis_within(given_axis, x->rank()) : std::nullopt;
  if (!axis) return declined();
  const Index length = Dims(x->shape.begin() + *axis, x->shape.end()).product();
  const auto factors = as_row(scale, length), shifts = as_row(bias, length);
  if (!factors || !shifts) return declined();
  Order order = order_of(*x);
  for (Index inner = *axis; inner < x->rank(); inner++) order = with_innermost(order, inner);
  const Result y(x->shape, order);
  unlocked(x->size(), [&] {
    normalize(dense(*x, order).floats(), x->size() / length, length, centre, epsilon, factors->floats(),
              shifts->floats(), y.floats());
  });
  return y.array;
}

// For [batch, channels, *space] whose channels are innermost, as they stay.
nb::object normalized_groups(const Chain& chain, Index groups, float epsilon, nb::handle array, nb::handle scale,
                             nb::handle bias, const nb::args& operands) {
  const auto x = floats(array);
  if (!x || x->rank() < 3 || groups < 1 || x->shape[1] % groups) return declined();
  const Index batch = x->shape[0], channels = x->shape[1];
  const auto factors = as_row(scale, channels), shifts = as_row(bias, channels);
  if (!factors || !shifts) return declined();
  const Order order = channels_last(x->rank());
  const auto compute = [&](const Epilogue& epilogue, float* y) {
    normalize_groups(dense(*x, order).floats(), batch, x->size() / batch / channels, channels, groups, epsilon,
                     factors->floats(), shifts->floats(), epilogue, y);
  };
  return chain.after(x->shape, order, operands, x->size(), compute, chain.may_round());
}

}  // namespace

void define_reductions(nb::module_& module) {
  const auto one = nb::arg();
  module.def("reduce", reduced);
  module.def("pool", pooled);
  module.def("softmax", softmax_along);
  module.def("normalize_groups", normalized_groups, one, one, one, one, nb::arg().none(), nb::arg().none(),
             nb::arg("operands"));
  module.def("normalize", normalized, one, one, one, one, nb::arg("scale").none() = nb::none(),
             nb::arg("bias").none() = nb::none());
}

}  // namespace graphrt
