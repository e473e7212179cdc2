// Sums of outer products, A^T B, which is what the gradient of a layer's weights is. The sum runs over positions, of
// which there may be far more than there are weights.
#pragma once

#include <functional>

#include "kernels/gemm.h"
#include "kernels/window.h"

namespace graphrt {

// c = a^T b, or with `adds` c += a^T b, over `count` rows. `rows` is rounded up to whole tiles and `columns` to whole
// vectors: all three must have room for that. For a `format` that rounds, `a` and `b` are what `as_terms` gives.
void outer_products(const float* a, Index a_pitch, const float* b, Index b_pitch, Index count, Index rows,
                    Index columns, bool adds, float* c, Index c_pitch, Format format = Format::kFloat32);

// Copy `count` rows, of floats or of bfloat16, as an operand for that. A format that rounds has each two rows in one.
void as_terms(Values from, Index stride, Index count, Index columns, Format format, float* to, Index pitch);

// A matrix with a row for each place of the window, and a column for each tap and channel.
struct Patches {
  Index rows() const { return Line::count(window, x.batch) * window[2].count; }
  Index columns() const { return window[0].kernel * window[1].kernel * window[2].kernel * x.channels; }
  // A block, as `as_terms` gives it.
  void gather(Index row, Index rows, Index column, Index columns, Format format, float* to, Index pitch) const;

  Image x;
  Window window;
  bool is_matrix;  // The image is one line, and the window one pixel.
};

// Call `finish(i, row)` with each row of a^T b, on any thread.
void outer_sums(const Patches& a, const Patches& b, Format format,
                const std::function<void(Index, const float*)>& finish);

}  // namespace graphrt
