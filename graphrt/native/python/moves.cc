// Ops that move elements. A result keeps its operand's layout, unless it must be row-major.
#include <nanobind/stl/vector.h>

#include <atomic>

#include "base/system.h"
#include "base/threads.h"
#include "kernels/copy.h"
#include "python/arrays.h"
#include "python/module.h"

namespace graphrt {
namespace {

// A row-major copy of `x`, under `shape`.
nb::object copy_as(nb::handle array, const Tensor& x, const Dims& shape) {
  const Result y(shape, row_major(shape.rank()), array);
  unlocked(x.size(), [&] { copy(x, {y.data, x.shape, dense_strides(x.shape, row_major(x.rank())), x.itemsize}); });
  return y.array;
}

nb::object row_major_copy(nb::handle array) {
  const auto x = items(array);
  return x ? copy_as(array, *x, x->shape) : declined();
}

// -1 is inferred, and a 0 keeps that axis's size.
std::optional<Dims> resolve_shape(const Tensor& x, const Tensor& wanted, bool allow_zero) {
  if (wanted.rank() != 1 || wanted.size() > kMaxRank) return {};
  Dims shape;
  Index inferred = -1;
  for (Index axis = 0; axis < wanted.size(); axis++) {
    Index size = reinterpret_cast<const int64_t*>(wanted.data)[axis * wanted.strides[0]];
    if (size == 0 && !allow_zero && axis < x.rank()) size = x.shape[axis];
    if (size == -1 && inferred < 0) size = 1, inferred = axis;
    if (size < 1) return {};
    shape.push(size);
  }
  if (inferred >= 0) shape[inferred] = x.size() / shape.product();
  return shape.product() == x.size() ? std::optional(shape) : std::nullopt;
}

nb::object reshape(bool allow_zero, nb::handle array, nb::handle sizes) {
  const auto x = items(array), wanted = int64s(sizes);
  const auto shape = x && wanted ? resolve_shape(*x, *wanted, allow_zero) : std::nullopt;
  if (!shape) return declined();
  const auto view = reshaped(*x, *shape);
  return view ? view_of(array, *view) : copy_as(array, *x, *shape);
}

nb::object concat(Index given_axis, const nb::args& arrays) {
  std::vector<Tensor> parts;
  for (nb::handle array : arrays) {
    const auto part = items(array);
    if (!part || !same_dtype(array, arrays[0])) return declined();
    parts.push_back(*part);
  }
  const auto axis = parts.empty() ? std::nullopt : axis_within(given_axis, parts[0].rank());
  if (!axis) return declined();
  Dims shape = parts[0].shape;
  Index total = 0;
  for (const Tensor& part : parts) {
    if (part.rank() == shape.rank()) total += shape[*axis] = part.shape[*axis];
    if (part.shape != shape) return declined();
  }
  shape[*axis] = total;
  auto smaller = [](const Tensor& a, const Tensor& b) { return a.size() < b.size(); };
  const Result y(shape, order_of(*std::max_element(parts.begin(), parts.end(), smaller)), nb::handle(arrays[0]));
  unlocked(y.size(), [&] {
    Index start = 0;
    for (const Tensor& part : parts) {
      copy(part, y.slice(*axis, start, part.shape[*axis]));
      start += part.shape[*axis];
    }
  });
  return y.array;
}

// `widths` has the amounts before and after each axis in turn.
nb::object padded(const std::vector<Index>& widths, int border, float fill, nb::handle array) {
  const auto x = floats(array);
  if (!x || widths.size() != 2u * x->rank() || border < 0 || border > 3) return declined();
  Dims before, shape = x->shape;
  for (size_t i = 0; i < widths.size(); i++) {
    const bool repeats = Border{border} == Border::kReflect || Border{border} == Border::kWrap;
    if (widths[i] < 0 || widths[i] > (repeats ? x->shape[i / 2] - 1 : kLargest)) return declined();
    if (i % 2 == 0) before.push(widths[i]);
    shape[i / 2] += widths[i];
  }
  const Result y(shape, order_of(*x));
  unlocked(y.size(), [&] { pad(*x, before, Border{border}, fill, y); });
  return y.array;
}

// `indices` and `weights` are dense, and shaped [outputs, taps]. Without weights there is one tap.
// Without weights, it takes any dtype whose stretches after the axis are whole words.
nb::object resampled(nb::handle array, Index given_axis, nb::handle indices, nb::handle weights) {
  const auto x = weights.is_none() ? items(array) : floats(array), sources = int32s(indices), factors = floats(weights);
  const auto axis = x ? axis_within(given_axis, x->rank()) : std::nullopt;
  if (!axis || !sources || sources->rank() != 2 || !is_dense(*sources, {0, 1})) return declined();
  const bool fits = factors ? factors->shape == sources->shape && is_dense(*factors, {0, 1})
                            : weights.is_none() && sources->shape[1] == 1;
  const auto* places = reinterpret_cast<const int32_t*>(sources->data);
  auto inside = [&](int32_t place) { return 0 <= place && place < x->shape[*axis]; };
  if (!fits || !std::all_of(places, places + sources->size(), inside)) return declined();
  const Order order = order_of(*x);
  Dims shape = x->shape;
  shape[*axis] = sources->shape[0];
  const auto [outer, length, inner] = fold_around(x->shape, order, *axis);
  if (inner * x->itemsize % 4) return declined();
  const Folded words{outer, length, inner * x->itemsize / 4};
  const Result y(shape, order, array);
  unlocked(y.size(), [&] {
    resample(dense(*x, order).floats(), words, places, factors ? factors->floats() : nullptr, sources->shape[0],
             sources->shape[1], y.floats());
  });
  return y.array;
}

// Rows of a table that is a mapping of a file, in which it starts at `offset`. They are read from the file, since
// touching the mapping would bring in all the rows around them. The application may have closed or reused `descriptor`.
nb::object read_rows(nb::handle array, nb::handle indices, int descriptor, uint64_t inode, Index offset) {
  const auto table = items(array), picks = int64s(indices);
  if (!table || table->rank() != 2 || !is_dense(*table, {0, 1}) || !picks || picks->rank() != 1) return declined();
  const Index size = file_size(descriptor, inode), rows = table->shape[0], bytes = table->shape[1] * table->itemsize;
  if (offset < 0 || offset > size || (size - offset) / bytes < rows) return declined();
  const Result y({picks->size(), table->shape[1]}, {0, 1}, array);
  std::atomic<bool> is_whole = true;
  unlocked(y.size(), [&] {
    parallel_ranges(picks->size(), 2e3, [&](Index first, Index last) {
      for (Index i = first; i < last; i++) {
        const Index pick = reinterpret_cast<const int64_t*>(picks->data)[i * picks->strides[0]];
        const Index row = pick < 0 ? pick + rows : pick;
        if (row < 0 || row >= rows || !read_at(descriptor, offset + row * bytes, y.data + i * bytes, bytes))
          is_whole = false;
      }
    });
  });
  return is_whole ? y.array : declined();
}

}  // namespace

void define_moves(nb::module_& module) {
  module.def("copy", row_major_copy);
  module.def("reshape", reshape);
  module.def("concat", concat);
  module.def("pad", padded);
  module.def("read_rows", read_rows);
  module.def("resample", resampled, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace graphrt
