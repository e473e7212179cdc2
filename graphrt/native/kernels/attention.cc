#include "kernels/attention.h"

#include "base/threads.h"
#include "kernels/gemm.h"
#include "kernels/norm.h"

namespace graphrt {
namespace {

// The weights are not divided by their sum; the result is, which is smaller.
void attend_queries(const Attention& attention, Index head, Index first, Index count, const Panels& k, const Panels& v,
                    const Tensor& y) {
  const FlushSubnormals flush;
  thread_local Scratch<float> room;
  const Index keys = k.columns, pitch = round_up(keys, kLanes);
  float *scores = room.reserve(count * pitch), inverses[kMostBlockRows];
  const Matrix q = matrix_of(attention.q, head), mask = attention.mask ? matrix_of(*attention.mask, head) : Matrix{};
  multiply(q.data + first * q.row_stride, q.row_stride, count, {k.data, k.depth, pitch}, 0, pitch, nullptr, scores,
           pitch);
  for (Index i = 0; i < count; i++) {
    float* row = scores + i * pitch;
    const float* shifts = mask.data ? mask.data + (first + i) * mask.row_stride : nullptr;
    scale_and_mask(row, keys, attention, shifts, mask.column_stride);
    inverses[i] = 1 / exponentiate_row(row, keys, row);
    if (attention.zero_nan && inverses[i] != inverses[i]) std::fill_n(row, keys, 0.f), inverses[i] = 1;
  }
  const Index stride = y.strides.from_end(2);
  float* out = y.floats() + y.offset(head, y.rank() - 2) + first * stride;
  multiply(scores, pitch, count, v, 0, v.columns, nullptr, out, stride);
  for (Index i = 0; i < count; i++) {
    float* row = out + i * stride;
    for_vectors(v.columns, [&](Index at, Index lanes) { store(row + at, load(row + at, lanes) * inverses[i], lanes); });
  }
}

}  // namespace

void scale_and_mask(float* scores, Index keys, const Attention& attention, const float* mask, Index mask_stride) {
  const float scale = attention.scale;
  const bool replaces = attention.replaces;
  if (!mask && scale == 1) return;
  for_vectors(keys, [=](Index i, Index lanes) {
    const Vec scaled = load(scores + i) * scale, shift = !mask         ? Vec{}
                                                         : mask_stride ? load(mask + i, lanes)
                                                                       : splat(*mask);
    store(scores + i, !replaces ? scaled + shift : shift != 0.f ? shift : scaled);
  });
}

void attend(const Attention& attention, const Tensor& y) {
  const Index heads = y.shape.without_last(2).product(), queries = y.shape.from_end(2), values = y.shape.from_end(1);
  const Index width = attention.k.shape.from_end(2), keys = attention.k.shape.from_end(1);
  const Index k_size = Panels::size(width, keys), v_size = Panels::size(keys, values);
  const Index block = keys <= 256 ? 4 * kTileRows : keys <= 4096 ? 6 * kTileRows : 2 * kTileRows;
  const double cycles = 500 + (queries + 8.0) * (k_size + v_size + 24 * keys) / (2 * kLanes);
  parallel_outer(heads, heads * cycles, [&](Index head) {
    thread_local Scratch<float> room;
    const Panels k{room.reserve(k_size + v_size), width, keys}, v{k.data + k_size, keys, values};
    pack(matrix_of(attention.k, head), nullptr, k);
    pack(matrix_of(attention.v, head), nullptr, v);
    parallel_for(ceil_div(queries, block), cycles, [&](Index i) {
      attend_queries(attention, head, i * block, std::min(block, queries - i * block), k, v, y);
    });
  });
}

}  // namespace graphrt
