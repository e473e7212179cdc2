#include "kernels/attention.h"

#include <utility>

#include "base/threads.h"
#include "kernels/dot.h"
#include "kernels/gemm.h"
#include "kernels/panels.h"
#include "kernels/softmax.h"

namespace graphrt {
namespace {

constexpr Index kFewQueries = 4;  // For more, the keys and values are worth packing.

constexpr Index kRowsAhead = 16;  // Keys and values are read once, mostly from memory.

struct Span {
  Index begin, end;
};

// The keys that a query sees. Neither end falls from one query to the next.
Span span_of(const Attention& attention, Index head, Index query) {
  if (!attention.rules) return {0, attention.k.shape.from_end(1)};
  const Rules& rules = *attention.rules;
  const Index sample = head / rules.heads, place = rules.offsets[sample] + query;
  const Index end = std::clamp<Index>(place + rules.after + 1, 0, rules.lengths[sample]);
  return {std::clamp<Index>(place - rules.before, 0, end), end};
}

Matrix mask_of(const Attention& attention, Index head) {
  return attention.mask ? matrix_of(*attention.mask, head) : Matrix{};
}

const float* shifts_of(const Matrix& mask, Index query, Index key = 0) {
  return mask.data ? mask.data + query * mask.row_stride + key * mask.column_stride : nullptr;
}

// A query's products with the keys that it sees become weights, which are not divided by their sum. That is left to
// the result, which is smaller, so this gives the factor. The row has a vector's room after its end.
float weigh(const Attention& attention, const Matrix& mask, Index head, Index query, Span span, float* row) {
  const Rules* rules = attention.rules;
  float* scores = row + span.begin;
  Index count = span.end - span.begin;
  if (rules && rules->softcap > 0) {  // The scale is applied afterwards.
    const float cap = rules->softcap / attention.scale;
    for_vectors(count, [=](Index i, Index) { store(scores + i, tanh(load(scores + i) / cap) * cap); });
  }
  float top = scale_and_mask(scores, count, attention, shifts_of(mask, query, span.begin), mask.column_stride);
  if (rules && std::all_of(scores, scores + count, [](float score) { return score == -kInfinity; })) {
    return std::fill_n(scores, count, 0.f), 1;
  }
  if (rules && rules->sinks) top = std::max(top, scores[count++] = rules->sinks[head % rules->heads]);
  const float inverse = 1 / sum_lanes(exponentiate(scores, count, top, 1, [=](Index i, Vec powers, Index lanes) ALWAYS {
                          store(scores + i, powers, lanes);
                        }));
  if (attention.zero_nan && inverse != inverse) return std::fill_n(scores, count, 0.f), 1;
  return inverse;
}

void scale_row(float* row, Index count, float factor) {
  for_vectors(count, [=](Index at, Index lanes) { store(row + at, load(row + at, lanes) * factor, lanes); });
}

// The operands of one head.
struct Head {
  Head(const Attention& attention, Index index, const Tensor& y)
      : index(index),
        q(matrix_of(attention.q, index)),
        k(matrix_of(attention.k, index)),
        v(matrix_of(attention.v, index)),
        mask(mask_of(attention, index)),
        y(matrix_of(y, index)),
        is_masked(mask.data &&
                  (mask.row_stride || !mask.column_stride ||
                   std::any_of(mask.data, mask.data + mask.columns, [](float shift) { return shift != 0; }))) {}

  // Its rows lie far apart, where the processor would not look ahead by itself.
  INLINE void fetch(Index position) const {
    const auto fetch_row = [=](const Matrix& m, Index stride, Index length)
                               ALWAYS { prefetch_rows(m.data, stride * 4, 1, length * 4, position); };
    fetch_row(q, q.row_stride, q.columns), fetch_row(y, y.row_stride, y.columns);
    if (k.row_stride == 1) fetch_row(k, k.column_stride, k.rows);
    if (v.column_stride == 1) fetch_row(v, v.row_stride, v.columns);
  }

  Index index;
  Matrix q, k, v, mask, y;
  bool is_masked;  // The mask of a sample without padding is a row of zeros.
};

// Keys share much, such as their bias. Taking the same vector from all changes no weight, and leaves less to round.
// That is the mean of some of them, if every query sees them all.
void pack_keys(const Attention& attention, const Matrix k, const Panels& panels) {
  if (!rounds(panels.format) || attention.rules || attention.mask || k.row_stride != 1) return pack(k, nullptr, panels);
  constexpr Index kSamples = 64;
  thread_local Scratch<float> room;
  const Index words = panels.column_words(), pitch = round_up(words, kLanes);
  float *const rounded = room.reserve((k.columns + 2) * pitch), *const mean = rounded + k.columns * pitch;
  const Index step = ceil_div(k.columns, kSamples);
  for_vectors(k.rows, [&](Index at, Index lanes) ALWAYS {
    Vec sum{};
    for (Index i = 0; i < k.columns; i += step) sum += load(k.data + i * k.column_stride + at, lanes);
    store(mean + at, abs(sum) < kInfinity ? sum / static_cast<float>(ceil_div(k.columns, step)) : Vec{});
  });
  for (Index i = 0; i < k.columns; i++) {
    const float* key = k.data + i * k.column_stride;
    prefetch_rows(key, k.column_stride * 4, 1, k.rows * 4, kRowsAhead);
    store(rounded + (i + 1) * pitch - kLanes, Vec{});
    for_vectors(k.rows, [=](Index at, Index lanes) ALWAYS {
      store_halves(rounded + i * pitch + at / 2, BFloatDot::narrow(load(key + at, lanes) - load(mean + at)));
    });
  }
  pack({rounded, words, k.columns, 1, pitch}, nullptr, {panels.data, words, k.columns});
}

// The scores of a few queries.
struct Scores {
  float* row(Index i) const { return data + i * pitch; }

  float* data;
  Index pitch, first, count, keys;
  float inverses[kMostBlockRows];
};

// `weigh` for queries that see all the keys. Each stage is taken for all rows, so that none waits for its maximum or
// its sum. Rounded weights take the start of their row, and end in a whole pair.
template <bool kRounds>
void weigh_all(const Attention& attention, const Head& head, const Head& next, Scores& scores) {
  const bool only_scaled = !head.is_masked && attention.scale > 0;
  const Index keys = scores.keys;
  const float scale = only_scaled ? attention.scale : 1;
  for (Index i = 0; i < scores.count; i++) {
    scores.inverses[i] = only_scaled ? largest(scores.row(i), keys)
                                     : scale_and_mask(scores.row(i), keys, attention,
                                                      shifts_of(head.mask, scores.first + i), head.mask.column_stride);
  }
  for (Index i = 0; i < scores.count; i++) {
    float* const row = scores.row(i);
    next.fetch(scores.first + i);
    const auto put = [=](Index at, Vec powers, Index) ALWAYS {
      kRounds ? store_halves(row + (at >> 1), BFloatDot::narrow(powers)) : store(row + at, powers);
    };
    store(row + scores.pitch - kLanes, exponentiate(row, keys, scores.inverses[i], scale, put));
  }
  for (Index i = 0; i < scores.count; i++) {
    const float sum = sum_lanes(load(scores.row(i) + scores.pitch - kLanes));
    scores.inverses[i] = 1 / sum;
    if (attention.zero_nan && sum != sum) std::fill_n(scores.row(i), keys, 0.f), scores.inverses[i] = 1;
  }
}

void weigh_by_rules(const Attention& attention, const Head& head, Scores& scores) {
  for (Index i = 0; i < scores.count; i++) {
    float* const row = scores.row(i);
    const Span span = span_of(attention, head.index, scores.first + i);
    scores.inverses[i] = weigh(attention, head.mask, head.index, scores.first + i, span, row);
    std::fill(row, row + span.begin, 0.f), std::fill(row + span.end, row + scores.keys, 0.f);
  }
}

void attend_queries(const Attention& attention, const Head& head, const Head& next, Index first, Index count,
                    const Panels& k, const Panels& v) {
  thread_local Scratch<float> room;
  const Index keys = std::max<Index>(1, span_of(attention, head.index, first + count - 1).end);
  const Index columns = round_up(k.columns, kLanes), pitch = columns + kLanes;
  check_room(count, kMostBlockRows);
  Scores scores;
  scores.data = room.reserve(count * pitch), scores.pitch = pitch, scores.first = first, scores.count = count,
  scores.keys = keys;
  const Index begin = std::min(span_of(attention, head.index, first).begin, keys - 1) / kPanel * kPanel;
  multiply(head.q.data + first * head.q.row_stride, head.q.row_stride, count, {k.data, k.depth, columns, k.format},
           begin, std::min(columns, round_up(keys, kPanel)), nullptr, scores.data, pitch);
  const bool halves = rounds(v.format) && !attention.rules;
  attention.rules ? weigh_by_rules(attention, head, scores)
                  : (halves ? weigh_all<true> : weigh_all<false>)(attention, head, next, scores);
  const Index stride = head.y.row_stride;
  float* const out = const_cast<float*>(head.y.data) + first * stride;
  multiply(EvenRows(scores.data, pitch, count, halves ? ceil_div(keys, 2) : keys, halves), v, 0, v.columns,
           {out, stride});
  for (Index i = 0; i < count; i++) scale_row(out + i * stride, v.columns, scores.inverses[i]);
}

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
        __builtin_prefetch(keys[i] + at + kRowsAhead * k.column_stride);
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
      if (i * kLanes % 16 == 0) __builtin_prefetch(row + i * kLanes + kRowsAhead * v.row_stride);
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

// One query, on the keys and values where they lie.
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
    for (Index key = span.begin; key < span.end; key += kRowsAhead) {
      for (Index i = 0; i < sharing; i++) {
        score(q + i * attention.q.strides.from_end(3), k, {key, std::min(key + kRowsAhead, span.end)},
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
    for (Index key = span.begin; key < span.end; key += kRowsAhead) {
      for (Index i = 0; i < sharing; i++) {
        blend_row(row_of(first + i), v, {key, std::min(key + kRowsAhead, span.end)}, part_of(first + i, stretch));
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

// The queries whose scores stay in the cache together. Processors with wide vectors have larger ones.
Index tiles_for(Index keys) {
  if (kLanes == 16 && keys <= 2048) return keys <= 256 ? 8 : 12;
  return keys <= 256 ? 4 : keys <= 4096 ? 6 : 2;
}

// So many heads in a row have the same keys and values.
Index sharing_of(const Attention& attention) {
  const bool shared = attention.k.rank() > 2 && !attention.k.strides.from_end(3) && !attention.v.strides.from_end(3);
  return shared ? attention.k.shape.from_end(3) : 1;
}

}  // namespace

float scale_and_mask(float* scores, Index keys, const Attention& attention, const float* mask, Index mask_stride) {
  const float scale = attention.scale;
  const bool replaces = attention.replaces;
  const auto change = [=](auto function) ALWAYS {
    return largest_along(keys, [=](Index i, Index lanes) ALWAYS {
      const Vec score = function(load(scores + i) * scale, i, lanes);
      return store(scores + i, score), score;
    });
  };
  if (!mask) return change([](Vec scaled, Index, Index) ALWAYS { return scaled; });
  if (mask_stride && !replaces)
    return change([=](Vec scaled, Index i, Index lanes) ALWAYS { return scaled + load(mask + i, lanes); });
  return change([=](Vec scaled, Index i, Index lanes) ALWAYS {
    const Vec shift = mask_stride ? load(mask + i, lanes) : splat(*mask);
    return !replaces ? scaled + shift : shift != 0.f ? shift : scaled;
  });
}

void attend(const Attention& attention, const Tensor& y) {
  const Index heads = y.shape.without_last(2).product(), queries = y.shape.from_end(2), values = y.shape.from_end(1);
  const Index width = attention.k.shape.from_end(2), keys = attention.k.shape.from_end(1);
  const Index sharing = sharing_of(attention);
  const bool dense_rows = attention.k.strides.from_end(2) == 1 && attention.v.strides.from_end(1) == 1;
  if (dense_rows && queries == 1 && sharing > 1 && keys > kStretch) return attend_in_stretches(attention, sharing, y);
  if (dense_rows && (queries == 1 || queries * sharing <= kFewQueries)) {
    return parallel_for(heads * queries, heads * queries * (300 + 2.0 * keys * (width + values) / kLanes),
                        [&](Index i) { attend_query(attention, i / queries, i % queries, y); });
  }
  const Format format = attention.format();
  const Index k_size = Panels::size(width, keys, format), v_size = Panels::size(keys, values, format);
  const Index tiles = format == Format::kTiles ? 1 : tiles_for(keys);
  const Index unit = tile_rows(format), each = ceil_div(queries, unit), blocks = ceil_div(each, tiles);
  const double cycles = heads * (500 + (queries + 8.0) * (k_size + v_size + 24 * keys) / (2 * kLanes));
  share_out(heads * blocks, cycles, [&](Claims& claims) {
    thread_local Scratch<float> room;
    const Panels k{room.reserve(k_size + v_size), width, keys, format}, v{k.data + k_size, keys, values, format};
    const FlushSubnormals flush;
    Head head(attention, 0, y), following = head;
    for (Index packed = -1; const Range next = claims.take();) {
      const Index index = next.first / blocks, block = next.first % blocks;
      if (index != head.index || packed < 0) {
        head = Head(attention, index, y), following = Head(attention, std::min(index + 1, heads - 1), y);
      }
      if (std::exchange(packed, index / sharing) != index / sharing)
        pack_keys(attention, head.k, k), pack(head.v, nullptr, v);
      const Index first = each * block / blocks * unit, last = std::min(queries, each * (block + 1) / blocks * unit);
      attend_queries(attention, head, following, first, last - first, k, v);
    }
  });
}

}  // namespace graphrt
