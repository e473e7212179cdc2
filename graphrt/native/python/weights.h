// Checked copies of weights, for the kernels that keep them. Each raises ValueError for an array that does not fit.
#pragma once

#include "kernels/copy.h"
#include "kernels/gemm.h"
#include "python/arrays.h"

namespace graphrt {

inline const float* checked_vector(nb::handle array, Index size) {
  const auto vector = optional_vector(array, size);
  require(vector.has_value(), "A bias or a factor must be a dense float32 vector, with a value for each output.");
  return *vector;
}

// It may be None, and then its data is null.
class Bias {
 public:
  Bias(nb::handle array, Index size) {
    if (const float* values = checked_vector(array, size)) std::copy_n(values, size, (buffer_ = Buffer(size)).data());
  }

  const float* data() const { return buffer_.data(); }

 private:
  Buffer buffer_;
};

// Those that round need the unit that they are for.
inline Format checked_format(Format format) {
  require(!rounds(format) || format == rounded_format(), "This processor does not use that format.");
  return format;
}

inline Packed packed_matrix(nb::handle array, nb::handle factors) {
  const auto w = floats(array);
  require(w && w->rank() == 2, "The weights must be a float32 matrix.");
  Packed packed(w->shape[0], w->shape[1]);
  pack(matrix_of(*w, 0), checked_vector(factors, packed.columns), packed);
  return packed;
}

// Floats; or, if allowed, bfloat16 that come in pairs along `axis`.
inline std::optional<Tensor> floats_or_pairs(nb::handle array, Index axis, bool allowed) {
  const auto x = allowed ? bfloat16s(array) : std::nullopt;
  if (!x) return floats(array);
  const auto at = axis_within(axis, x->rank());
  return at && x->shape[*at] % 2 == 0 ? x : std::nullopt;
}

// Whether `x` has unit stride along `axis`, and each pair of bfloat16 there is an aligned word.
inline bool is_in_words(const Tensor& x, Index axis) {
  uintptr_t offsets = reinterpret_cast<uintptr_t>(x.data);
  for (int other = 0; other < x.rank(); other++) {
    if (other != axis && x.shape[other] > 1) offsets |= x.strides[other] * x.itemsize;
  }
  return x.strides[axis] == 1 && offsets % 4 == 0;
}

// `with_unit_stride`, such that this holds.
inline Held in_words(const Tensor& x, const Order& order) {
  if (x.itemsize != 2 || is_in_words(x, order.from_end(1))) return with_unit_stride(x, order);
  Held aligned(x.shape, order, x.itemsize);
  copy(x, aligned);
  return aligned;
}

// `x` as a matrix whose rows have unit stride, with all dims but the last merged.
inline Held as_rows(const Tensor& x) {
  const Dims shape{x.size() / x.shape.from_end(1), x.shape.from_end(1)};
  if (const auto view = reshaped(x, shape)) return in_words(*view, {0, 1});
  Held rows = dense(x, row_major(x.rank()));
  rows.shape = shape, rows.strides = {shape[1], 1};
  return rows;
}

// The words of such rows.
inline Matrix words_of(const Tensor& rows) {
  const int halves = rows.itemsize == 2;
  return {rows.floats(), rows.shape[0], rows.shape[1] >> halves, rows.strides[0] >> halves, 1};
}

}  // namespace graphrt
