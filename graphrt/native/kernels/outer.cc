#include "kernels/outer.h"

#include <utility>

#include "base/threads.h"
#include "kernels/copy.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

// So many positions are copied at a time: of `b` for a whole block of the result, and of `a` for a band of its rows.
constexpr Index kPositions = 128, kBandRows = 32 * kTileRows, kBlockRows = 4 * kBandRows, kBlockColumns = 512;
constexpr Index kAhead = 4;  // Rows that are fetched before they are copied.

template <int kVectors>
void outer_tile(const float* a, Index a_pitch, const float* b, Index b_pitch, Index count, bool adds, float* c,
                Index c_pitch) {
  Vec sums[kTileRows][kVectors] = {};
  UNROLL
  for (int line = 0; line < kTileRows * kVectors; line += ceil_div(16, kLanes)) {
    __builtin_prefetch(c + line / kVectors * c_pitch + line % kVectors * kLanes, 1);
  }
  _Pragma("GCC unroll 4") for (Index i = 0; i < count; i++, a += a_pitch, b += b_pitch) {
    Vec right[kVectors];
    UNROLL
    for (int v = 0; v < kVectors; v++) right[v] = load(b + v * kLanes);
    UNROLL
    for (int row = 0; row < kTileRows; row++) {
      const Vec left = splat(a[row]);
      UNROLL
      for (int v = 0; v < kVectors; v++) sums[row][v] += left * right[v];
    }
  }
  UNROLL
  for (int row = 0; row < kTileRows; row++, c += c_pitch) {
    UNROLL
    for (int v = 0; v < kVectors; v++) store(c + v * kLanes, adds ? sums[row][v] + load(c + v * kLanes) : sums[row][v]);
  }
}

constexpr auto kTiles = []<size_t... i>(std::index_sequence<i...>) {
  return std::array{outer_tile<i + 1>...};
}(std::make_index_sequence<kTileVectors>());

INLINE void copy_floats(const float* from, Index count, float* to) {
  for_vectors(count, [&](Index i, Index lanes) { store(to + i, load(from + i, lanes), lanes); });
}

// The size of equal blocks of at most `most` that cover `size`.
Index block_for(Index size, Index most, Index multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

// Those formats' micro-kernels take the terms of a sum side by side, so `a` is transposed and `b` is packed.
void rounded_outer_products(const float* a, Index a_pitch, const Matrix& b, Index rows, Format format, Sums c) {
  thread_local Scratch<float> room;
  const Index size = Panels::size(b.rows, b.columns, format), pitch = odd_pitch(b.rows);
  const Panels panels{room.reserve(size + kBandRows * pitch), b.rows, b.columns, format};
  float* const band = panels.data + size;
  pack(b, nullptr, panels);
  for (Index row = 0; row < rows; row += kBandRows) {
    const Index some = std::min(kBandRows, rows - row);
    transpose(a + row, a_pitch, band, pitch, some, b.rows);
    multiply(EvenRows(band, pitch, some, b.rows), panels, 0, b.columns,
             {c.data + row * c.stride, c.stride, nullptr, c.adds});
  }
}

}  // namespace

void outer_products(const float* a, Index a_pitch, const float* b, Index b_pitch, Index count, Index rows,
                    Index columns, bool adds, float* c, Index c_pitch, Format format) {
  if (rounds(format)) {
    return rounded_outer_products(a, a_pitch, {b, count, columns, b_pitch, 1}, rows, format,
                                  {c, c_pitch, nullptr, adds});
  }
  for (Index column = 0; column < columns; column += kPanel) {
    const auto tile = kTiles[(std::min(kPanel, columns - column) - 1) / kLanes];
    const Index share = ceil_div(count, ceil_div(rows, kTileRows));  // Of the next panel, for each tile to fetch.
    for (Index row = 0, next = 0; row < rows; row += kTileRows) {
      for (const Index end = std::min(next + share, count); next < end; next++) {
        __builtin_prefetch(b + next * b_pitch + std::min(column + kPanel, columns), 0, 2);
      }
      tile(a + row, a_pitch, b + column, b_pitch, count, adds, c + row * c_pitch + column, c_pitch);
    }
  }
}

// Taps that are neighbours in memory are copied as one run.
void Patches::gather(Index row, Index rows, Index column, Index columns, float* to, Index pitch) const {
  const auto& [depth, height, width] = window;
  if (is_matrix) {
    for (Index i = 0; i < rows; i++) {
      const float *from = x.at(0, 0, 0, row + i) + column, *ahead = from + (i + kAhead < rows) * kAhead * x.strides[2];
      for (Index at = 0; at < columns; at += 16) __builtin_prefetch(ahead + at);
      copy_floats(from, columns, to + i * pitch);
    }
    return;
  }
  const Index taps = width.dilation == 1 && x.strides[2] == x.channels ? width.kernel : 1, length = taps * x.channels;
  for (Index done = 0; done < rows;) {
    const Line line(window, (row + done) / width.count);
    const Index first = (row + done) % width.count, some = std::min(rows - done, width.count - first);
    for (Index run = column / length; run * length < column + columns; run++) {
      const Index tap = run * taps, above = tap / width.kernel;
      const Index z = depth.start(line.z) + above / height.kernel * depth.dilation;
      const Index y = height.start(line.y) + above % height.kernel * height.dilation;
      const Index begin = std::max<Index>(column - run * length, 0);
      const Index end = std::min(column + columns - run * length, length);
      const Index size = depth.holds(z) && height.holds(y) ? width.size : 0;
      Index place = width.start(first) + tap % width.kernel * width.dilation;
      float* out = to + done * pitch + (run * length + begin - column);
      for (Index i = 0; i < some; i++, place += width.stride, out += pitch) {
        const Index low = std::clamp(-place * x.channels, begin, end);
        const Index high = std::clamp((size - place) * x.channels, low, end);
        if (high - low < end - begin) std::fill_n(out, end - begin, 0.f);
        if (low == high) continue;
        copy_floats(x.at(line.sample, z, y, 0) + (place * x.strides[2] + low), high - low, out + (low - begin));
      }
    }
    done += some;
  }
}

// A task is one block of the result. If those are too few for the threads, the positions are divided into parts too.
void outer_sums(const Patches& a, const Patches& b, Format format,
                const std::function<void(Index, const float*)>& finish) {
  const Index count = a.rows(), rows = a.columns(), columns = b.columns();
  const Index wanted = 2 * thread_count(), most_parts = ceil_div(count, 2 * kPositions);
  const Index width = block_for(columns, kBlockColumns, kPanel), across = ceil_div(columns, width);
  const Index parts = std::min(
      most_parts, ceil_div(rows * columns <= 65536 ? 3 * wanted : wanted / 2, across * ceil_div(rows, kBlockRows)));
  const Index down_at_least =
      std::max(ceil_div(rows, kBlockRows), std::min(ceil_div(wanted, parts * across), ceil_div(rows, 48)));
  const Index even = parts * across % thread_count() ? round_up(down_at_least, thread_count()) : down_at_least;
  const Index height = round_up(ceil_div(rows, even), kTileRows), down = ceil_div(rows, height), blocks = down * across;
  const Index pitch = odd_pitch(columns), size = round_up(rows, kTileRows) * pitch;
  const Buffer sums(parts * size);
  parallel_for(parts * blocks, 1.0 * count * rows * columns / kLanes, [&](Index task) {
    const FlushSubnormals flush;
    thread_local Scratch<float> room;
    const Index part = task / blocks, row = task % down * height, column = task / down % across * width;
    const Index own_rows = std::min(height, rows - row), own_columns = std::min(width, columns - column);
    const Index first = count * part / parts, last = count * (part + 1) / parts;
    const Index band = block_for(own_rows, kBandRows, kTileRows), step = block_for(last - first, kPositions, 1);
    const Index a_pitch = odd_pitch(band), b_pitch = odd_pitch(width);
    float *left = room.reserve(kPositions * (a_pitch + b_pitch)), *right = left + kPositions * a_pitch;
    for (Index start = first; start < last; start += step) {
      const Index some = std::min(step, last - start);
      b.gather(start, some, column, own_columns, right, b_pitch);
      for (Index top = row; top < row + own_rows; top += band) {
        const Index tall = std::min(band, row + own_rows - top);
        a.gather(start, some, top, tall, left, a_pitch);
        outer_products(left, a_pitch, right, b_pitch, some, tall, own_columns, start > first,
                       sums.data() + part * size + top * pitch + column, pitch, format);
      }
    }
  });
  parallel_ranges(rows, 1.0 * parts * columns, [&](Index first, Index last) {
    for (Index row = first; row < last; row++) {
      float* total = sums.data() + row * pitch;
      for (Index part = 1; part < parts; part++) {
        for (Index i = 0; i < columns; i += kLanes) store(total + i, load(total + i) + load(total + part * size + i));
      }
      finish(row, total);
    }
  });
}

}  // namespace graphrt
