// Matrix products and attention.
#include "kernels/attention.h"
#include "kernels/copy.h"
#include "kernels/matmul.h"
#include "python/chain.h"
#include "python/heads.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

// A matrix of weights, packed a piece at a time, so that no more than a piece of the original need be in memory.
class Weights : public Packed {
 public:
  Weights(Index depth, Index columns, Format format)
      : Packed(checked(depth), checked(columns), checked_format(format)) {}

  void fill(nb::handle array, nb::handle factors, Index row, Index column) {
    const auto piece = floats(array);
    require(piece && piece->rank() == 2, "The weights must be a float32 matrix.");
    const Index rows = piece->shape[0], width = piece->shape[1];
    require(row >= 0 && row <= depth - rows && column >= 0 && column <= columns - width && column % panel_width == 0 &&
                (width % panel_width == 0 || column + width == columns),
            "The piece must be whole panels of the matrix.");
    pack_piece(matrix_of(*piece, 0), checked_vector(factors, width), *this, row, column);
  }

 private:
  static Index checked(Index size) {
    require(size > 0 && size <= kLargest, "The weights are empty or too large.");
    return size;
  }
};

// x @ w + bias. Several may share their weights.
class Linear {
 public:
  Linear(const Weights& weights, nb::handle bias, const Chain& chain)
      : weights_(weights), bias_(bias, weights_.columns), chain_(chain) {}

  nb::object run(nb::handle array, const nb::args& operands) const {
    const auto x = floats_or_pairs(array, -1, rounds(weights_.format));
    if (!x || x->rank() == 0 || x->shape.from_end(1) != weights_.depth) return declined();
    Dims shape = x->shape;
    shape.from_end(1) = weights_.columns;
    const auto compute = [&](const Epilogue& epilogue, float* y) {
      matmul(words_of(as_rows(*x)), weights_, bias_.data(), epilogue, y);
    };
    const double work = 1.0 * x->size() * weights_.columns;
    return chain_.after(shape, row_major(x->rank()), operands, work, compute, rounds(weights_.format));
  }

 private:
  const Weights& weights_;
  Bias bias_;
  Chain chain_;
};

// The stack `x` with `leading` before its last two dims.
Tensor stacked_as(const Tensor& x, Dims leading) {
  leading.push(x.shape.from_end(2)), leading.push(x.shape.from_end(1));
  return *broadcast_to(x, leading);
}

// The shape of a @ b, for operands of at least two dims.
std::optional<Dims> product_shape(const Dims& a, const Dims& b) {
  if (a.rank() < 2 || b.rank() < 2 || a.from_end(1) != b.from_end(2)) return {};
  auto shape = broadcast(a.without_last(2), b.without_last(2));
  if (shape) shape->push(a.from_end(2)), shape->push(b.from_end(1));
  return shape;
}

nb::object multiply_stacks(const Chain& chain, nb::handle first, nb::handle second, const nb::args& operands) {
  const auto a = floats(first), b = floats(second);
  const auto shape = a && b ? product_shape(a->shape, b->shape) : std::nullopt;
  if (!shape) return declined();
  const Dims leading = shape->without_last(2);
  const double work = 1.0 * shape->product() * a->shape.from_end(1);
  return chain.after(*shape, row_major(shape->rank()), operands, work, [&](const Epilogue& epilogue, float* y) {
    if (b->shape.without_last(2).product() == 1) {  // One matrix for all rows.
      const Held rows = as_rows(*a);
      Dims last_two{b->shape.from_end(2), b->shape.from_end(1)};
      return batched_matmul(rows, *reshaped(*b, last_two), epilogue, y);
    }
    batched_matmul(stacked_as(with_unit_stride(*a, row_major(a->rank())), leading), stacked_as(*b, leading), epilogue,
                   y);
  });
}

// The shape that `x` has with each head so many times in a row.
std::optional<Dims> with_repeats(const std::optional<Tensor>& x, Index repeats) {
  if (!x || repeats == 1) return x ? std::optional(x->shape) : std::nullopt;
  if (x->rank() < 3 || repeats < 1 || repeats > kLargest) return {};
  Dims shape = x->shape;
  shape.from_end(3) *= repeats;
  return shape;
}

// The result has the layout of `q`, so that merging its heads again is a view.
nb::object attention(float scale, bool replaces, bool zero_nan, Index repeats, bool may_round, nb::handle queries,
                     nb::handle keys, nb::handle values, nb::handle shifts) {
  const auto q = floats(queries), k = floats(keys), v = floats(values), mask = floats(shifts);
  const auto k_shape = with_repeats(k, repeats), v_shape = with_repeats(v, repeats);
  if (!q || !k_shape || !v_shape || (!mask && !shifts.is_none())) return declined();
  const auto scores = product_shape(q->shape, *k_shape);
  const auto shape = scores ? product_shape(*scores, *v_shape) : std::nullopt;
  if (!shape || (mask && !broadcast_to(*mask, *scores)) || (repeats > 1 && shape->rank() == kMaxRank))
    return declined();
  const Dims leading = shape->without_last(2);
  const Result y(*shape, with_innermost(order_of(stacked_as(*q, leading)), shape->rank() - 1));
  Dims groups = leading;
  if (repeats > 1) groups.from_end(1) /= repeats;
  const auto grouped = [&](const Tensor& x) { return repeats > 1 ? in_groups(x, groups.from_end(1)) : x; };
  const auto shared = [&](const Tensor& x) { return repeats > 1 ? repeated(x, repeats) : x; };
  unlocked(1.0 * scores->product() * q->shape.from_end(1), [&] {
    const Held rows = with_unit_stride(*q, row_major(q->rank()));
    Attention job{grouped(stacked_as(rows, leading)),
                  shared(stacked_as(*k, groups)),
                  shared(stacked_as(*v, groups)),
                  {},
                  scale,
                  replaces,
                  zero_nan,
                  nullptr,
                  may_round};
    const bool strided = mask && mask->rank() > 0 && mask->strides.from_end(1) != 0;
    const Held spread = strided ? with_unit_stride(*mask, row_major(mask->rank())) : Held(mask.value_or(Tensor{}));
    if (mask) job.mask = grouped(stacked_as(*broadcast_to(spread, *scores), leading));
    attend(job, grouped(y));
  });
  return y.array;
}

}  // namespace

void define_products(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Weights>(module, "Weights", nb::dynamic_attr(), nb::is_weak_referenceable())
      .def(nb::init<Index, Index, Format>())
      .def("fill", &Weights::fill, any, any, nb::arg(), nb::arg());
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<const Weights&, nb::handle, const Chain&>(), nb::arg(), any, nb::arg(), nb::keep_alive<1, 2>())
      .def("run", &Linear::run);
  module.def("matmul", multiply_stacks);
  module.def("attention", attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), any, any, any,
             nb::arg("mask").none() = nb::none());
}

}  // namespace graphrt
