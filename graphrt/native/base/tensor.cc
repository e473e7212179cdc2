#include "base/tensor.h"

#include <cstdlib>
#include <stdexcept>

namespace graphrt {

void refuse_overflow() { throw std::length_error("A native kernel was given more dims, rows or steps than it holds."); }

Dims Dims::filled(int count, Index value) {
  Dims dims;
  while (count-- > 0) dims.push(value);
  return dims;
}

Index Dims::product() const {
  Index total = 1;
  for (Index item : *this) {
    if (__builtin_mul_overflow(total, item, &total)) return std::numeric_limits<Index>::max();
  }
  return total;
}

Tensor Tensor::slice(Index axis, Index start, Index count, Index step) const {
  Tensor part = *this;
  part.data += start * strides[axis] * itemsize;
  part.shape[axis] = count;
  part.strides[axis] *= step;
  return part;
}

Index Tensor::offset(Index index, int axes) const {
  Index total = 0;
  for (int axis = axes - 1; axis >= 0 && index > 0; axis--) {
    total += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return total;
}

Matrix matrix_of(const Tensor& stack, Index index) {
  return {stack.floats() + stack.offset(index, stack.rank() - 2), stack.shape.from_end(2), stack.shape.from_end(1),
          stack.strides.from_end(2), stack.strides.from_end(1)};
}

Order row_major(int rank) {
  Order order;
  for (int axis = 0; axis < rank; axis++) order.push(axis);
  return order;
}

Order channels_last(int rank) { return with_innermost(row_major(rank), 1); }

Order with_innermost(const Order& order, Index axis) {
  Order moved;
  for (Index other : order) {
    if (other != axis) moved.push(other);
  }
  moved.push(axis);
  return moved;
}

Order order_of(const Tensor& x) {
  Order order = row_major(x.rank());
  Dims places;
  for (int axis = 0; axis < x.rank(); axis++) {
    if (x.shape[axis] > 1 && x.strides[axis] != 0) places.push(axis);
  }
  auto stride_at = [&](int i) { return std::abs(x.strides[order[places[i]]]); };
  for (int i = 1; i < places.rank(); i++) {
    for (int j = i; j > 0 && stride_at(j - 1) < stride_at(j); j--) std::swap(order[places[j - 1]], order[places[j]]);
  }
  return order;
}

Tensor sorted(const Tensor& x, const Order& order) {
  Tensor result{x.data, {}, {}, x.itemsize};
  for (Index axis : order) result.shape.push(x.shape[axis]), result.strides.push(x.strides[axis]);
  return result;
}

Dims dense_strides(const Dims& shape, const Order& order) {
  Dims strides = shape;
  size_t stride = 1;  // Unsigned, since a shape is checked for overflow only when it is allocated.
  for (int i = order.rank() - 1; i >= 0; i--) {
    strides[order[i]] = static_cast<Index>(stride);
    stride *= shape[order[i]];
  }
  return strides;
}

bool is_dense(const Tensor& x, const Order& order) {
  const Dims strides = dense_strides(x.shape, order);
  for (int axis = 0; axis < x.rank(); axis++) {
    if (x.shape[axis] > 1 && x.strides[axis] != strides[axis]) return false;
  }
  return true;
}

std::optional<Dims> broadcast(const Dims& a, const Dims& b) {
  if (a.rank() < b.rank()) return broadcast(b, a);
  Dims shape = a;
  for (int place = 1; place <= b.rank(); place++) {
    if (a.from_end(place) == 1) {
      shape.from_end(place) = b.from_end(place);
    } else if (b.from_end(place) != 1 && b.from_end(place) != a.from_end(place)) {
      return {};
    }
  }
  return shape;
}

std::optional<Tensor> broadcast_to(const Tensor& x, const Dims& shape) {
  if (x.rank() > shape.rank()) return {};
  Tensor spread{x.data, shape, Dims::filled(shape.rank(), 0), x.itemsize};
  for (int place = 1; place <= x.rank(); place++) {
    if (x.shape.from_end(place) == 1) continue;
    if (x.shape.from_end(place) != shape.from_end(place)) return {};
    spread.strides.from_end(place) = x.strides.from_end(place);
  }
  return spread;
}

std::optional<Tensor> reshaped(const Tensor& x, const Dims& shape) {
  Tensor result{x.data, shape, shape, x.itemsize};
  int old_axis = x.rank();
  Index left = 1, stride = 1;  // What remains of the evenly spaced run of elements that is being divided up.
  for (int axis = shape.rank() - 1; axis >= 0; axis--) {
    while (left % shape[axis] != 0) {
      if (--old_axis < 0) return {};
      if (x.shape[old_axis] == 1) continue;
      if (left == 1) stride = x.strides[old_axis];
      if (x.strides[old_axis] != stride * left) return {};
      left *= x.shape[old_axis];
    }
    result.strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  return result;
}

Folded fold_around(const Dims& shape, const Order& order, Index axis) {
  const Index inner = dense_strides(shape, order)[axis];
  return {shape.product() / (shape[axis] * inner), shape[axis], inner};
}

}  // namespace graphrt
