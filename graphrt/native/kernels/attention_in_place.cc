// Attention for a few queries, as a decoder has, on the keys and values where they lie.
#include "base/threads.h"
#include "kernels/attention_weights.h"
#include "kernels/softmax.h"

namespace graphrt {
namespace {

constexpr Index kFewQueries = 4;  // For more, the keys and values are worth packing.

// Each lane gets the sum of one of the vectors: pairs of them are merged, until one is left.
template <int kCount>
INLINE Vec sum_each(const Vec* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const Vec low = sum_each<kHalf>(vectors), high = sum_each<kHalf>(vectors + kHalf);
    IntVec own, other;
    UNROLL
    for (int lane = 0; lane < kLanes; lane++) {
      own[lane] = lane + (lane & kHalf ? kLanes : 0), other[lane] = own[lane] ^ kHalf;
    }
    return shuffle(low, high, own) + shuffle(low, high, other);
  }
}

// The products of one query with the columns of `k`, each of which is dense. It writes whole vectors.
void score(const float* q, const Matrix& k, Span span, float* row) {
  for (Index key = span.begin; key < span.end; key += kLanes) {
    const float* keys[kLanes];
    Vec sums[kLanes] = {};
    UNROLL
    for (Index i = 0; i < kLanes; i++) keys[i] = k.data + std::min(key + i, span.end - 1) * k.column_stride;
    for_vectors(k.rows, [&](Index at, Index lanes) ALWAYS {
      const Vec part = load(q + at, lanes);
      UNROLL
      for (Index i = 0; i < kLanes; i++) {
        __builtin_prefetch(keys[i] + at + kKeysAhead * k.column_stride);
        sums[i] += part * load(keys[i] + at, lanes);
      }
    });
    store(row + key, sum_each<kLanes>(sums));
  }
}

// Add the weighted sum of the rows of `v` to the vectors of `y` from `column` on.
template <int kVectors>
INLINE void blend(const float* weights, const Matrix& v, Span span, Index column, Index lanes, float* y) {
  Vec sums[kVectors];
  UNROLL
  for (int i = 0; i < kVectors; i++) sums[i] = load(y + column + i * kLanes, lanes);
  for (Index key = span.begin; key < span.end; key++) {
    const float* row = v.data + key * v.row_stride + column;
    UNROLL
    for (int i = 0; i < kVectors; i++) {
      if (i * kLanes % 16 == 0) __builtin_prefetch(row + i * kLanes + kKeysAhead * v.row_stride);
      sums[i] += weights[key] * load(row + i * kLanes, lanes);
    }
  }
  UNROLL
  for (int i = 0; i < kVectors; i++) store(y + column + i * kLanes, sums[i], lanes);
}

void blend_row(const float* weights, const Matrix& v, Span span, float* y) {
  Index column = 0;
  for (; column + 64 <= v.columns; column += 64) blend<64 / kLanes>(weights, v, span, column, kLanes, y);
  for (; column < v.columns; column += kLanes) blend<1>(weights, v, span, column, v.columns - column, y);
}

void attend_query(const Attention& attention, Index head, Index query, const Tensor& y) {
  const FlushSubnormals flush;
  thread_local Scratch<float> room;
  const Matrix q = matrix_of(attention.q, head), k = matrix_of(attention.k, head), v = matrix_of(attention.v, head);
  const Span span = span_of(attention, head, query);
  float* row = room.reserve(k.columns + kLanes);
  float* out = y.floats() + y.offset(head, y.rank() - 2) + query * y.strides.from_end(2);
  score(q.data + query * q.row_stride, k, span, row);
  const float inverse = weigh(attention, mask_of(attention, head), head, query, span, row);
  std::fill_n(out, v.columns, 0.f);
  blend_row(row, v, span, out);
  scale_row(out, v.columns, inverse);
}

constexpr Index kStretch = 128;  // Keys.

// One query for each head, on a long cache. The heads that share keys and values take turns on a few of them, so each
// comes from memory once. Threads share out stretches of keys, since the groups may be too few.
void attend_in_stretches(const Attention& attention, Index sharing, const Tensor& y) {
  const Index heads = y.shape.without_last(2).product(), values = y.shape.from_end(1);
  const Index keys = attention.k.shape.from_end(1), stretches = ceil_div(keys, kStretch), pitch = keys + 2 * kLanes;
  const Buffer scores(heads * pitch), parts(heads * stretches * values), inverses(heads);
  const auto row_of = [&](Index head) { return scores.data<float>() + head * pitch; };
  const auto part_of = [&](Index head, Index i) { return parts.data<float>() + (head * stretches + i) * values; };
  const auto in_stretches = [&](auto work) {
    parallel_for(heads / sharing * stretches, 2.0 * heads * keys * values / kLanes, [&](Index task) {
      const FlushSubnormals flush;
      const Index first = task / stretches * sharing, stretch = task % stretches;
      const Span seen = span_of(attention, first, 0);
      const Index begin = seen.begin + stretch * kStretch;
      work(first, stretch, Span{begin, std::min(begin + kStretch, seen.end)});
    });
  };
  in_stretches([&](Index first, Index, Span span) {
    const Matrix k = matrix_of(attention.k, first);
    const float* q = matrix_of(attention.q, first).data;
    for (Index key = span.begin; key < span.end; key += kKeysAhead) {
      for (Index i = 0; i < sharing; i++) {
        score(q + i * attention.q.strides.from_end(3), k, {key, std::min(key + kKeysAhead, span.end)},
              row_of(first + i));
      }
    }
  });
  parallel_for(heads, 3.0 * heads * keys, [&](Index head) {
    const FlushSubnormals flush;
    inverses.data<float>()[head] =
        weigh(attention, mask_of(attention, head), head, 0, span_of(attention, head, 0), row_of(head));
  });
  in_stretches([&](Index first, Index stretch, Span span) {
    const Matrix v = matrix_of(attention.v, first);
    for (Index i = 0; i < sharing; i++) std::fill_n(part_of(first + i, stretch), values, 0.f);
    for (Index key = span.begin; key < span.end; key += kKeysAhead) {
      for (Index i = 0; i < sharing; i++) {
        blend_row(row_of(first + i), v, {key, std::min(key + kKeysAhead, span.end)}, part_of(first + i, stretch));
      }
    }
  });
  for (Index head = 0; head < heads; head++) {
    float* out = y.floats() + y.offset(head, y.rank() - 2);
    for_vectors(values, [&](Index at, Index lanes) {
      Vec sum{};
      for (Index i = 0; i < stretches; i++) sum += load(part_of(head, i) + at, lanes);
      store(out + at, sum * inverses.data<float>()[head], lanes);
    });
  }
}

}  // namespace

bool attend_in_place(const Attention& attention, const Tensor& y) {
  const Index heads = y.shape.without_last(2).product(), queries = y.shape.from_end(2), values = y.shape.from_end(1);
  const Index width = attention.k.shape.from_end(2), keys = attention.k.shape.from_end(1);
  const Index sharing = sharing_of(attention);
  const bool dense_rows = attention.k.strides.from_end(2) == 1 && attention.v.strides.from_end(1) == 1;
  if (!dense_rows || (queries > 1 && queries * sharing > kFewQueries)) return false;
  if (queries == 1 && sharing > 1 && keys > kStretch) {
    attend_in_stretches(attention, sharing, y);
  } else {
    parallel_for(heads * queries, heads * queries * (300 + 2.0 * keys * (width + values) / kLanes),
                 [&](Index i) { attend_query(attention, i / queries, i % queries, y); });
  }
  return true;
}

}  // namespace graphrt
