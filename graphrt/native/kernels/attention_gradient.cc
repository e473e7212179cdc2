// The backward pass of attention. The weights are computed again, a few queries at a time, so they are never stored.
#include <cmath>

#include "base/simd.h"
#include "base/threads.h"
#include "kernels/attention_weights.h"
#include "kernels/gemm.h"
#include "kernels/gradients.h"
#include "kernels/outer.h"
#include "kernels/softmax.h"

namespace graphrt {
namespace {

constexpr Index kQueries = 8 * kTileRows;

Matrix transposed(const Matrix& m) { return {m.data, m.columns, m.rows, m.column_stride, m.row_stride}; }

void copy_rows(const float* from, Index from_pitch, Index rows, Index columns, const float* to, Index to_pitch) {
  for (Index row = 0; row < rows; row++) {
    std::copy_n(from + row * from_pitch, columns, const_cast<float*>(to) + row * to_pitch);
  }
}

// One query's scores become its weights, and the gradient for those becomes that for the product of q and k.
void through_softmax(const Attention& attention, const float* mask, Index mask_stride, Index keys, float* scores,
                     float* gradient) {
  const float top = scale_and_mask(scores, keys, attention, mask, mask_stride);
  const float inverse = 1 / exponentiate_row(scores, keys, top, scores), scale = attention.scale;
  if (std::isnan(inverse)) {
    std::fill_n(scores, keys, attention.zero_nan ? 0 : inverse), std::fill_n(gradient, keys, 0.f);
    return;
  }
  Vec total{};
  for_vectors(keys, [&](Index i, Index lanes) {
    store(scores + i, load(scores + i) * inverse);
    total += keep(load(scores + i) * load(gradient + i), lanes, 0);
  });
  const float mean = sum_lanes(total);
  // A row's slopes sum to 0. What the mean's rounding leaves would add up in the gradient of the keys' bias.
  total = Vec{};
  for_vectors(keys,
              [&](Index i, Index lanes) { total += keep(load(scores + i) * (load(gradient + i) - mean), lanes, 0); });
  const float rest = sum_lanes(total);
  const bool replaces = mask && attention.replaces;
  for_vectors(keys, [=](Index i, Index lanes) {
    const Vec slope = load(scores + i) * (load(gradient + i) - mean - rest) * scale;
    const Vec replaced = !replaces ? Vec{} : mask_stride ? load(mask + i, lanes) : splat(*mask);
    store(gradient + i, replaced != 0.f ? Vec{} : slope);
  });
}

void head_gradient(const Attention& attention, Index head, const Matrix& g, const Matrix& for_q, const Matrix& for_k,
                   const Matrix& for_v) {
  const Matrix q = matrix_of(attention.q, head), k = matrix_of(attention.k, head), v = matrix_of(attention.v, head);
  const Matrix mask = mask_of(attention, head);
  const Index width = k.rows, keys = k.columns, values = v.columns, tall = round_up(keys, kTileRows);
  const Index pitch = odd_pitch(keys), q_pitch = round_up(width, kLanes), v_pitch = round_up(values, kLanes);
  thread_local Scratch<float> room;
  const Format format = attention.format();
  const Index sizes[] = {Panels::size(width, keys, format), Panels::size(values, keys, format),
                         Panels::size(keys, width, format)};
  float* next =
      room.reserve(sizes[0] + sizes[1] + sizes[2] + 3 * kQueries * pitch + (tall + kQueries) * (q_pitch + v_pitch));
  auto take = [&](Index count) { return (next += count) - count; };
  const Panels k_columns{take(sizes[0]), width, keys, format}, v_columns{take(sizes[1]), values, keys, format};
  const Panels k_rows{take(sizes[2]), keys, width, format};
  float *weights = take(kQueries * pitch), *slopes = take(kQueries * pitch), *terms = take(kQueries * pitch);
  float *own_q = take(kQueries * q_pitch), *own_g = take(kQueries * v_pitch);
  float *k_sums = take(tall * q_pitch), *v_sums = take(tall * v_pitch);
  pack(k, nullptr, k_columns), pack(transposed(v), nullptr, v_columns), pack(transposed(k), nullptr, k_rows);
  for (Index first = 0; first < q.rows; first += kQueries) {
    const Index count = std::min(kQueries, q.rows - first);
    const float *queries = q.data + first * q.row_stride, *cotangents = g.data + first * g.row_stride;
    as_terms({queries}, q.row_stride, count, width, format, own_q, q_pitch);
    as_terms({cotangents}, g.row_stride, count, values, format, own_g, v_pitch);
    multiply(queries, q.row_stride, count, k_columns, 0, keys, nullptr, weights, pitch);
    multiply(cotangents, g.row_stride, count, v_columns, 0, keys, nullptr, slopes, pitch);
    for (Index i = 0; i < count; i++) {
      const float* shifts = shifts_of(mask, first + i);
      through_softmax(attention, shifts, mask.column_stride, keys, weights + i * pitch, slopes + i * pitch);
    }
    float* out = const_cast<float*>(for_q.data) + first * for_q.row_stride;
    multiply(slopes, pitch, count, k_rows, 0, width, nullptr, out, for_q.row_stride);
    const auto add_products = [&](const float* rows, const float* others, Index columns, float* sums, Index own_pitch) {
      if (rounds(format)) as_terms({rows}, pitch, count, keys, format, terms, pitch), rows = terms;
      outer_products(rows, pitch, others, own_pitch, count, keys, columns, first > 0, sums, own_pitch, format);
    };
    add_products(slopes, own_q, width, k_sums, q_pitch), add_products(weights, own_g, values, v_sums, v_pitch);
  }
  copy_rows(k_sums, q_pitch, keys, width, for_k.data, for_k.row_stride);
  copy_rows(v_sums, v_pitch, keys, values, for_v.data, for_v.row_stride);
}

}  // namespace

void attention_gradient(const Attention& attention, const Tensor& cotangent, const Tensor& for_q, const Tensor& for_k,
                        const Tensor& for_v) {
  const double cycles = 1.0 * cotangent.size() * for_k.shape.from_end(2);
  parallel_for(cotangent.shape.without_last(2).product(), cycles, [&](Index head) {
    const FlushSubnormals flush;
    head_gradient(attention, head, matrix_of(cotangent, head), matrix_of(for_q, head), matrix_of(for_k, head),
                  matrix_of(for_v, head));
  });
}

}  // namespace graphrt
