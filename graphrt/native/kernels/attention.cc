#include "kernels/attention.h"

#include <utility>

#include "base/threads.h"
#include "kernels/attention_weights.h"
#include "kernels/dot.h"
#include "kernels/gemm.h"
#include "kernels/panels.h"
#include "kernels/softmax.h"

namespace graphrt {
namespace {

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
    prefetch_rows(key, k.column_stride * 4, 1, k.rows * 4, kKeysAhead);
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
  scores.data = room.reserve(count * pitch), scores.pitch = pitch;
  scores.first = first, scores.count = count, scores.keys = keys;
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

// The queries whose scores stay in the cache together. Processors with wide vectors have larger ones.
Index tiles_for(Index keys) {
  if (kLanes == 16 && keys <= 2048) return keys <= 256 ? 8 : 12;
  return keys <= 256 ? 4 : keys <= 4096 ? 6 : 2;
}

}  // namespace

void attend(const Attention& attention, const Tensor& y) {
  if (attend_in_place(attention, y)) return;
  const Index heads = y.shape.without_last(2).product(), queries = y.shape.from_end(2), values = y.shape.from_end(1);
  const Index width = attention.k.shape.from_end(2), keys = attention.k.shape.from_end(1);
  const Index sharing = sharing_of(attention);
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
