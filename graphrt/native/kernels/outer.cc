#include "kernels/outer.h"

#include <utility>

#include "base/threads.h"
#include "kernels/gemm.h"

namespace graphrt {
namespace {

// So many positions of a block of each operand are copied at a time. With their sums they fit the second cache.
constexpr Index kPositions = 128, kBlockRows = 24 * kTileRows, kBlockColumns = 256;

template <int kVectors>
void outer_tile(const float* a, Index a_pitch, const float* b, Index b_pitch, Index count, bool adds, float* c,
                Index c_pitch) {
  Vec sums[kTileRows][kVectors] = {};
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

}  // namespace

void outer_products(const float* a, Index a_pitch, const float* b, Index b_pitch, Index count, Index rows,
                    Index columns, bool adds, float* c, Index c_pitch) {
  for (Index column = 0; column < columns; column += kPanel) {
    const auto tile = kTiles[(std::min(kPanel, columns - column) - 1) / kLanes];
    for (Index row = 0; row < rows; row += kTileRows) {
      tile(a + row, a_pitch, b + column, b_pitch, count, adds, c + row * c_pitch + column, c_pitch);
    }
  }
}

// Taps that are neighbours in memory are copied as one run.
void Patches::gather(Index row, Index rows, Index column, Index columns, float* to, Index pitch) const {
  const auto& [depth, height, width] = window;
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
void outer_sums(const Patches& a, const Patches& b, const std::function<void(Index, const float*)>& finish) {
  const Index count = a.rows(), rows = a.columns(), columns = b.columns();
  const Index height = block_for(rows, kBlockRows, kTileRows), width = block_for(columns, kBlockColumns, kPanel);
  const Index down = ceil_div(rows, height), across = ceil_div(columns, width), blocks = down * across;
  const Index parts = std::min(ceil_div(6 * thread_count(), blocks), ceil_div(count, 2 * kPositions));
  const Index pitch = odd_pitch(columns), size = round_up(rows, kTileRows) * pitch;
  const Buffer sums(parts * size);
  parallel_for(parts * blocks, 1.0 * count * rows * columns / kLanes, [&](Index task) {
    const FlushSubnormals flush;
    thread_local Scratch<float> room;
    const Index part = task / blocks, row = task % down * height, column = task / down % across * width;
    const Index own_rows = std::min(height, rows - row), own_columns = std::min(width, columns - column);
    const Index first = count * part / parts, last = count * (part + 1) / parts;
    const Index a_pitch = odd_pitch(height), b_pitch = odd_pitch(width), step = block_for(last - first, kPositions, 1);
    float *left = room.reserve(kPositions * (a_pitch + b_pitch)), *right = left + kPositions * a_pitch;
    for (Index start = first; start < last; start += step) {
      const Index some = std::min(step, last - start);
      a.gather(start, some, row, own_rows, left, a_pitch);
      b.gather(start, some, column, own_columns, right, b_pitch);
      outer_products(left, a_pitch, right, b_pitch, some, own_rows, own_columns, start > first,
                     sums.data() + part * size + row * pitch + column, pitch);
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
