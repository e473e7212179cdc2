#include "kernels/decoding.h"

#include "base/simd.h"
#include "base/threads.h"

namespace graphrt {
namespace {

void rotate_row(const float* x, const float* cos, const float* sin, Rotation rotation, Index width, float* y) {
  const Index pairs = rotation.pairs, second = rotation.second;
  if (rotation.interleaved) {
    for (Index i = 0; i < pairs; i++) {
      const float a = x[2 * i], b = x[2 * i + 1];
      y[2 * i] = a * cos[i] - b * sin[i], y[2 * i + 1] = b * cos[second + i] + a * sin[second + i];
    }
  } else {
    for_vectors(pairs, [=](Index i, Index lanes) ALWAYS {
      const Vec a = load(x + i, lanes), b = load(x + pairs + i, lanes);
      store(y + i, a * load(cos + i, lanes) - b * load(sin + i, lanes), lanes);
      store(y + pairs + i, b * load(cos + second + i, lanes) + a * load(sin + second + i, lanes), lanes);
    });
  }
  std::copy(x + 2 * pairs, x + width, y + 2 * pairs);
}

// The first `rows` of a matrix, one after another. Gives their end.
float* append_rows(const Matrix& from, Index rows, float* to) {
  if (from.row_stride == from.columns) return std::copy_n(from.data, rows * from.columns, to);
  for (Index row = 0; row < rows; row++) to = std::copy_n(from.data + row * from.row_stride, from.columns, to);
  return to;
}

}  // namespace

void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, Rotation rotation, const Tensor& y) {
  const Index rows = x.shape.from_end(2), width = x.shape.from_end(1);
  parallel_ranges(x.size() / (rows * width), 100 + 0.5 * rows * width, [&](Index first, Index last) {
    for (Index i = first; i < last; i++) {
      const Matrix in = matrix_of(x, i), c = matrix_of(cos, i), s = matrix_of(sin, i);
      float* out = y.floats() + y.offset(i, y.rank() - 2);
      for (Index row = 0; row < rows; row++) {
        rotate_row(in.data + row * in.row_stride, c.data + row * c.row_stride, s.data + row * s.row_stride, rotation,
                   width, out + row * y.strides.from_end(2));
      }
    }
  });
}

void extend_cache(const std::optional<Tensor>& past, const Tensor& added, const Index* starts, const Tensor& y) {
  const Index heads = y.shape[1], width = y.shape[3], size = y.shape[2] * width;
  parallel_for(y.shape[0] * heads, y.size(), [&](Index i) {
    const Index start = starts[i / heads];
    float *const first = y.floats() + i * size, *to = first;
    if (past) to = append_rows(matrix_of(*past, i), std::min(start, past->shape[2]), to);
    std::fill(to, first + start * width, 0.f);
    std::fill(append_rows(matrix_of(added, i), added.shape[2], first + start * width), first + size, 0.f);
  });
}

}  // namespace graphrt
