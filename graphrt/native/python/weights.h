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

// What a product in `format` multiplies: floats; or, if it rounds, bfloat16 seen as words, each a pair along `axis`.
inline std::optional<Tensor> operand_for(Format format, nb::handle array, Index axis) {
  auto x = rounds(format) ? bfloat16s(array) : std::nullopt;
  if (!x) return floats(array);
  const auto at = axis_within(axis, x->rank());
  if (!at || x->strides[*at] != 1 || x->shape[*at] % 2 || reinterpret_cast<uintptr_t>(x->data) % 4) return {};
  x->strides[*at] = 2, x->shape[*at] /= 2, x->itemsize = 4;
  for (Index& stride : x->strides) {
    if (stride % 2) return {};
    stride /= 2;
  }
  return x;
}

// `x` as a matrix whose rows have unit stride, with all dims but the last merged.
inline Held as_rows(const Tensor& x) {
  const Dims shape{x.size() / x.shape.from_end(1), x.shape.from_end(1)};
  if (const auto view = reshaped(x, shape)) return with_unit_stride(*view, {0, 1});
  Held rows = dense(x, row_major(x.rank()));
  rows.shape = shape, rows.strides = {shape[1], 1};
  return rows;
}

}  // namespace graphrt
