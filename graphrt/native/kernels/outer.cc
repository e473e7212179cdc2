#include "kernels/outer.h"

#include <utility>

#include "base/threads.h"
#include "kernels/amx.h"
#include "kernels/copy.h"
#include "kernels/dot.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

// So many positions, or pairs of them, are copied at a time: of `b` for a whole block of the result, and of `a` for a
// band of its rows.
constexpr Index kPositions = 128, kBandRows = 32 * kTileRows, kBlockRows = 4 * kBandRows, kBlockColumns = 512;
constexpr Index kAhead = 4;  // Rows that are fetched before they are copied.

template <bool kInPairs, int kVectors>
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
      const Vec left = from_bits(reinterpret_cast<const uint32_t*>(a)[row] + BitsVec{});
      UNROLL
      for (int v = 0; v < kVectors; v++)
        kInPairs ? BFloatDot::add(sums[row][v], left, right[v]) : void(sums[row][v] += left * right[v]);
    }
  }
  UNROLL
  for (int row = 0; row < kTileRows; row++, c += c_pitch) {
    UNROLL
    for (int v = 0; v < kVectors; v++) store(c + v * kLanes, adds ? sums[row][v] + load(c + v * kLanes) : sums[row][v]);
  }
}

template <bool kInPairs>
constexpr auto kTiles = []<size_t... i>(std::index_sequence<i...>) {
  return std::array{outer_tile<kInPairs, i + 1>...};
}(std::make_index_sequence<kTileVectors>());

// The size of equal blocks of at most `most` that cover `size`.
Index block_for(Index size, Index most, Index multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

Index words_for(Index count, Format format) { return Panels{nullptr, count, 0, format}.column_words(); }

// The matrix unit takes a row's terms side by side, so `a` is transposed.
void outer_products_on_tiles(Words a, Words b, Index words, Index rows, Index columns, bool adds, float* c,
                             Index c_pitch) {
  thread_local Scratch<float> room;
  const Index pitch = odd_pitch(words);
  float* const turned = room.reserve(round_up(rows, kSide) * pitch);
  transpose(a.data, a.pitch, turned, pitch, rows, words);
  MatrixUnit unit;
  const auto take = [=](Index row, Index count, Index column, const float* sums) {
    for (float* to = c + row * c_pitch + column; count > 0; count--, to += c_pitch, sums += kBlockSide) {
      store(to, adds ? load(to) + load(sums) : load(sums));
    }
  };
  multiply_on_tiles<false>(unit, {turned, pitch}, b, rows, words, columns, take);
}

template <bool kIsRounded>
void interleave_rows(const float* from, Index stride, Index count, Index columns, float* to, Index pitch) {
  for (Index row = 0; row < count; row += 2, from += 2 * stride, to += pitch) {
    const bool has_second = row + 1 < count;
    prefetch_rows(from, stride * 4, 2, columns * 4 >> kIsRounded, 2 * kAhead);
    for_vectors(columns, [=](Index i, Index lanes) ALWAYS {
      const Vec first = load_values<kIsRounded>(from, i, lanes);
      const Vec second = has_second ? load_values<kIsRounded>(from + stride, i, lanes) : Vec{};
      store(to + i,
            kIsRounded ? from_bits(bits_of(first) >> 16 | bits_of(second)) : BFloatDot::interleave(first, second));
    });
  }
}

// The block as it lies in the windows. Taps that are neighbours in memory are copied as one run.
void copy_windows(const Image& x, const Window& window, Index row, Index rows, Index column, Index columns, float* to,
                  Index pitch) {
  const auto& [depth, height, width] = window;
  const Index words = x.words();
  const Index taps = width.dilation == 1 && x.strides[2] == words ? width.kernel : 1, length = taps * words;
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
        const Index low = std::clamp(-place * words, begin, end);
        const Index high = std::clamp((size - place) * words, low, end);
        if (high - low < end - begin) std::fill_n(out, end - begin, 0.f);
        if (low == high) continue;
        copy_floats(x.at(line.sample, z, y, 0) + (place * x.strides[2] + low), high - low, out + (low - begin));
      }
    }
    done += some;
  }
}

}  // namespace

void as_terms(Values from, Index stride, Index count, Index columns, Format format, float* to, Index pitch) {
  if (!rounds(format)) {
    for (Index row = 0; row < count; row++) {
      prefetch_rows(from.data, stride * 4, 1, columns * 4, row + kAhead);
      copy_floats(from.data + row * stride, columns, to + row * pitch);
    }
    return;
  }
  (from.is_rounded ? interleave_rows<true> : interleave_rows<false>)(from.data, stride, count, columns, to, pitch);
  for (Index word = ceil_div(count, 2); word < words_for(count, format); word++)
    std::fill_n(to + word * pitch, columns, 0.f);
}

void outer_products(const float* a, Index a_pitch, const float* b, Index b_pitch, Index count, Index rows,
                    Index columns, bool adds, float* c, Index c_pitch, Format format) {
  count = words_for(count, format);
  if (format == Format::kTiles)
    return outer_products_on_tiles({a, a_pitch}, {b, b_pitch}, count, rows, columns, adds, c, c_pitch);
  for (Index column = 0; column < columns; column += kPanel) {
    const auto tile =
        (rounds(format) ? kTiles<true> : kTiles<false>)[(std::min(kPanel, columns - column) - 1) / kLanes];
    const Index share = ceil_div(count, ceil_div(rows, kTileRows));  // Of the next panel, for each tile to fetch.
    for (Index row = 0, next = 0; row < rows; row += kTileRows) {
      for (const Index end = std::min(next + share, count); next < end; next++) {
        __builtin_prefetch(b + next * b_pitch + std::min(column + kPanel, columns), 0, 2);
      }
      tile(a + row, a_pitch, b + column, b_pitch, count, adds, c + row * c_pitch + column, c_pitch);
    }
  }
}

void Patches::gather(Index row, Index rows, Index column, Index columns, Format format, float* to, Index pitch) const {
  constexpr Index kRows = 2 * kSide;  // Whole words for any format.
  const int halves = x.is_rounded;
  if (is_matrix)
    return as_terms({x.at(0, 0, 0, row) + (column >> halves), x.is_rounded}, x.strides[2], rows, columns, format, to,
                    pitch);
  if (!rounds(format)) return copy_windows(x, window, row, rows, column, columns, to, pitch);
  thread_local Scratch<float> room;
  float* const copied = room.reserve(kRows * pitch);
  for (Index done = 0; done < rows; done += kRows) {
    const Index some = std::min(kRows, rows - done);
    copy_windows(x, window, row + done, some, column >> halves, columns >> halves, copied, pitch);
    as_terms({copied, x.is_rounded}, pitch, some, columns, format, to + done / 2 * pitch, pitch);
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
    const Index band = block_for(own_rows, kBandRows, kTileRows),
                step = block_for(last - first, kPositions << rounds(format), 2);
    const Index a_pitch = odd_pitch(band), b_pitch = odd_pitch(width);
    float *left = room.reserve(kPositions * (a_pitch + b_pitch)), *right = left + kPositions * a_pitch;
    for (Index start = first; start < last; start += step) {
      const Index some = std::min(step, last - start);
      b.gather(start, some, column, own_columns, format, right, b_pitch);
      for (Index top = row; top < row + own_rows; top += band) {
        const Index tall = std::min(band, row + own_rows - top);
        a.gather(start, some, top, tall, format, left, a_pitch);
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
