// Views for attention in which a group of query heads shares one head of keys and values.
#pragma once

#include "python/arrays.h"

namespace graphrt {

// `x` with one more dim before its last two.
inline Tensor with_heads(const Tensor& x, Index size, Index stride) {
  Tensor view{x.data, x.shape.without_last(2), x.strides.without_last(2)};
  view.shape.push(size), view.strides.push(stride);
  for (const int place : {2, 1}) view.shape.push(x.shape.from_end(place)), view.strides.push(x.strides.from_end(place));
  return view;
}

// [..., rows, columns] as [..., times, rows, columns].
inline Tensor repeated(const Tensor& x, Index times) { return with_heads(x, times, 0); }

// [..., heads, rows, columns] as [..., groups, heads / groups, rows, columns].
inline Tensor in_groups(const Tensor& x, Index groups) {
  Tensor view = with_heads(x, x.shape.from_end(3) / groups, x.strides.from_end(3));
  view.shape.from_end(4) = groups, view.strides.from_end(4) *= view.shape.from_end(3);
  return view;
}

}  // namespace graphrt
