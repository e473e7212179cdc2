// Moving elements: copies between any two layouts, padding, and resampling along an axis.
#pragma once

#include "base/memory.h"
#include "base/tensor.h"

namespace graphrt {

// Both have one shape, and one item size: 1, 2, 4 or 8 bytes.
void copy(const Tensor& from, const Tensor& to);

// to[row][column] = from[row + column * from_stride], for floats.
void transpose(const float* from, Index from_stride, float* to, Index to_stride, Index rows, Index columns);

// A tensor, with the memory that holds it if it is a copy.
struct Held : Tensor {
  Held() = default;
  explicit Held(const Tensor& view) : Tensor(view) {}
  Held(const Dims& shape, const Order& order, Index itemsize = 4);

  Buffer buffer;
};

// `x` itself if it is dense in that order, and else a copy that is.
Held dense(const Tensor& x, const Order& order);

// `x` itself if its stride along the innermost axis of `order` is 1, and else a dense copy.
Held with_unit_stride(const Tensor& x, const Order& order);

enum class Border { kConstant, kReflect, kEdge, kWrap };

// Put `x` into `y`, `before` elements along each axis, and fill the rest. A reflected or wrapped border must be
// narrower than `x`.
void pad(const Tensor& x, const Dims& before, Border border, float fill, const Tensor& y);

// y[o, i, n] = the sum over t of x[o, sources[i, t], n] * weights[i, t]. Without weights there is one tap.
void resample(const float* x, Folded folded, const int32_t* sources, const float* weights, Index count, Index taps,
              float* y);

}  // namespace graphrt
