// Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity. A tile of 6x6 inputs and a filter are each
// transformed to 36 values; those are multiplied point by point, which over all channels is 36 matrix products; and
// the 36 sums are transformed to 4x4 outputs.
#include "base/threads.h"
#include "kernels/conv.h"
#include "kernels/gradients.h"
#include "kernels/outer.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

constexpr Index kSide = 6, kPoints = kSide * kSide, kOutputs = 4;
constexpr float kSixth = 1.f / 6;

using Six = std::array<Vec, kSide>;

INLINE Six from_inputs(const Six& d) {
  const Vec even1 = d[4] - 4.f * d[2], odd1 = d[3] - 4.f * d[1], even2 = d[4] - d[2], odd2 = d[3] - d[1];
  return {even1 + 4.f * d[0] - d[2], even1 + odd1,       even1 - odd1,
          even2 + 2.f * odd2,        even2 - 2.f * odd2, d[5] - d[3] - 4.f * odd2};
}

INLINE Six from_taps(Vec a, Vec b, Vec c) {
  const Vec near = (a + c) * -kSixth, far = (a * 0.25f + c) * kSixth, odd = b * kSixth;
  return {a * 0.25f, near - odd, near + odd, far + 0.5f * odd, far - 0.5f * odd, c};
}

// The transposes of `from_taps` and of `to_outputs`, for the gradient of the weights.
INLINE std::array<Vec, 3> to_taps(const Six& s) {
  const Vec near = (s[1] + s[2]) * -kSixth, far = (s[3] + s[4]) * kSixth;
  return {(s[0] + far) * 0.25f + near, (s[2] - s[1] + (s[3] - s[4]) * 0.5f) * kSixth, near + far + s[5]};
}

INLINE Six from_outputs(Vec a, Vec b, Vec c, Vec d) {
  const Vec even1 = a + c, odd1 = b + d, even2 = a + 4.f * c, odd2 = 2.f * b + 8.f * d;
  return {a, even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, d};
}

INLINE std::array<Vec, kOutputs> to_outputs(const Six& m) {
  const Vec sum1 = m[1] + m[2], gap1 = m[1] - m[2], sum2 = m[3] + m[4], gap2 = m[3] - m[4];
  return {m[0] + sum1 + sum2, gap1 + 2.f * gap2, sum1 + 4.f * sum2, gap1 + 8.f * gap2 + m[5]};
}

// The tiles of an image, as the outputs of a window.
Window tiles_of(Window window) {
  for (int i : {1, 2}) window[i].count = ceil_div(window[i].count, kOutputs);
  return window;
}

// Point p of the tile goes to to[p * pitch]. The last vector of channels overlaps the one before it.
template <bool kAtEdge>
void transform_input(const Image& x, const Window& window, Line line, Index top, Index left, float* to, Index pitch) {
  for (Index next = 0; next < x.channels; next += kLanes) {
    const Index channel = std::min(next, x.channels - kLanes);
    Vec half[kSide][kSide];
    for (int i = 0; i < kSide; i++) {
      Six row;
      UNROLL
      for (int j = 0; j < kSide; j++) {
        const bool inside = !kAtEdge || (window[1].holds(top + i) && window[2].holds(left + j));
        row[j] = inside ? load(x.at(line.sample, 0, top + i, left + j) + channel) : Vec{};
      }
      row = from_inputs(row);
      UNROLL
      for (int j = 0; j < kSide; j++) half[j][i] = row[j];
    }
    for (int j = 0; j < kSide; j++) {
      const Six column = from_inputs({half[j][0], half[j][1], half[j][2], half[j][3], half[j][4], half[j][5]});
      UNROLL
      for (int i = 0; i < kSide; i++) store(to + (i * kSide + j) * pitch + channel, column[i]);
    }
  }
}

// Only `rows` by `columns` of the tile lie inside the result.
void transform_output(const float* from, Index pitch, Index channels, const float* bias, float* y, Index row_stride,
                      Index rows, Index columns) {
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = std::min(next, channels - kLanes);
    const Vec offset = bias ? load(bias + channel) : Vec{};
    Vec half[kOutputs][kSide];
    for (int j = 0; j < kSide; j++) {
      Six column;
      UNROLL
      for (int i = 0; i < kSide; i++) column[i] = load(from + (i * kSide + j) * pitch + channel);
      const auto four = to_outputs(column);
      UNROLL
      for (int i = 0; i < kOutputs; i++) half[i][j] = four[i];
    }
    for (int i = 0; i < rows; i++) {
      const auto four = to_outputs({half[i][0], half[i][1], half[i][2], half[i][3], half[i][4], half[i][5]});
      UNROLL
      for (int j = 0; j < kOutputs; j++) {
        if (j < columns) store(y + i * row_stride + j * channels + channel, four[j] + offset);
      }
    }
  }
}

// Tile `index`, counted over the whole batch.
void transform_tile(const Image& x, const Window& window, const Window& tiles, Index index, float* to, Index pitch) {
  const Line line(tiles, index / tiles[2].count);
  const Index top = window[1].start(line.y * kOutputs), left = window[2].start(index % tiles[2].count * kOutputs);
  const bool whole = top >= 0 && left >= 0 && top + kSide <= window[1].size && left + kSide <= window[2].size;
  (whole ? transform_input<false> : transform_input<true>)(x, window, line, top, left, to, pitch);
}

void transform_cotangent(const Image& y, const Window& window, const Window& tiles, Index index, float* to,
                         Index pitch) {
  const Line line(tiles, index / tiles[2].count);
  const Index top = line.y * kOutputs, left = index % tiles[2].count * kOutputs;
  const Index rows = window[1].count - top, columns = window[2].count - left;
  for (Index next = 0; next < y.channels; next += kLanes) {
    const Index channel = std::min(next, y.channels - kLanes);
    Six half[kOutputs];
    for (int i = 0; i < kOutputs; i++) {
      auto at = [&](int j) {
        return i < rows && j < columns ? load(y.at(line.sample, 0, top + i, left + j) + channel) : Vec{};
      };
      half[i] = from_outputs(at(0), at(1), at(2), at(3));
    }
    for (int j = 0; j < kSide; j++) {
      const Six column = from_outputs(half[0][j], half[1][j], half[2][j], half[3][j]);
      UNROLL
      for (int i = 0; i < kSide; i++) store(to + (i * kSide + j) * pitch + channel, column[i]);
    }
  }
}

// One output's sums at the 36 points become those for its 9 taps. All rows have room for whole vectors.
void restore_taps(const float* from, Index pitch, Index inputs, float* to, Index to_pitch) {
  for (Index input = 0; input < inputs; input += kLanes) {
    Six half[3];
    for (int j = 0; j < kSide; j++) {
      Six column;
      UNROLL
      for (int i = 0; i < kSide; i++) column[i] = load(from + (i * kSide + j) * pitch + input);
      const auto three = to_taps(column);
      UNROLL
      for (int i = 0; i < 3; i++) half[i][j] = three[i];
    }
    for (int i = 0; i < 3; i++) {
      const auto three = to_taps(half[i]);
      UNROLL
      for (int j = 0; j < 3; j++) store(to + (3 * i + j) * to_pitch + input, three[j]);
    }
  }
}

// How many tiles there are, or 0 if the form does not apply. The transforms need enough channels to pay.
Index count_tiles(Index inputs, Index outputs, const Window& window, Index batch) {
  auto is_plain_3 = [](const Axis& axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
  const bool flat = window[0].size == 1 && window[0].kernel == 1 && window[0].count == 1 && window[0].before == 0;
  if (!flat || !is_plain_3(window[1]) || !is_plain_3(window[2])) return 0;
  if (std::min(inputs, outputs) < 16 || std::min(window[1].count, window[2].count) < kOutputs) return 0;
  const Window tiles = tiles_of(window);
  return Line::count(tiles, batch) * tiles[2].count;
}

}  // namespace

WinogradFilter::WinogradFilter(const Filter& filter)
    : inputs_(filter.inputs), outputs_(filter.outputs), buffer_(kPoints * odd_pitch(Panels::size(inputs_, outputs_))) {
  const Panels taps = filter.group(0);
  parallel_for(ceil_div(outputs_, kPanel), 20.0 * inputs_ * outputs_, [&](Index panel) {
    const Index column = panel * kPanel;
    for (Index input = 0; input < inputs_; input++) {
      for (Index lane = 0; lane < taps.width_at(column); lane += kLanes) {
        auto tap = [&](Index index) { return vector_at(taps, index * inputs_ + input, column, lane); };
        Six rows[3];
        for (int i = 0; i < 3; i++) rows[i] = from_taps(tap(3 * i), tap(3 * i + 1), tap(3 * i + 2));
        for (int j = 0; j < kSide; j++) {
          const Six points = from_taps(rows[0][j], rows[1][j], rows[2][j]);
          for (int i = 0; i < kSide; i++) store(point(i * kSide + j).at(input, column) + lane, points[i]);
        }
      }
    }
  });
}

// The larger weights need enough tiles to pay. The form saves more than a dot product of pairs does.
bool WinogradFilter::pays(const Filter& filter, const Window& window, Index batch) {
  if (filter.format == Format::kTiles) return false;
  return filter.groups == 1 && count_tiles(filter.inputs, filter.outputs, window, batch) >=
                                   (filter.inputs * filter.outputs <= 256 * 256 ? 12 : 96);
}

void WinogradFilter::convolve(const Image& x, const Window& window, const float* bias, const Epilogue& epilogue,
                              float* y) const {
  const Window tiles = tiles_of(window);
  const Index across = tiles[2].count, total = Line::count(tiles, x.batch) * across;
  const Index height = window[1].count, width = window[2].count;
  const Index wanted = inputs_ * outputs_ <= 64 * 64 ? 18 : inputs_ * outputs_ <= 128 * 128 ? 30 : 48;
  const Index block = round_up(ceil_div(total, ceil_div(total, wanted)), kTileRows);
  const double cycles_per_point = 1.0 * block * inputs_ * outputs_ / (2 * kLanes);
  parallel_outer(ceil_div(total, block), kPoints * cycles_per_point * total / block, [&](Index index) {
    const Index first = index * block, count = std::min(block, total - first);
    const Index in_pitch = odd_pitch(count * inputs_), out_pitch = odd_pitch(count * outputs_);
    thread_local Scratch<float> room;
    float *in = room.reserve(kPoints * (in_pitch + out_pitch)), *out = in + kPoints * in_pitch;

    parallel_for(count, 12.0 * count * inputs_,
                 [&](Index i) { transform_tile(x, window, tiles, first + i, in + i * inputs_, in_pitch); });
    parallel_for(kPoints, kPoints * cycles_per_point, [&](Index p) {
      const FlushSubnormals flush;
      multiply(in + p * in_pitch, inputs_, count, point(p), 0, outputs_, nullptr, out + p * out_pitch, outputs_);
    });
    parallel_for(count, 12.0 * count * outputs_, [&](Index i) {
      const Line line(tiles, (first + i) / across);
      const Index top = line.y * kOutputs, left = (first + i) % across * kOutputs;
      const Index rows = std::min(kOutputs, height - top), columns = std::min(kOutputs, width - left);
      const Index pixel = (line.sample * height + top) * width + left;
      transform_output(out + i * outputs_, out_pitch, outputs_, bias, y + pixel * outputs_, width * outputs_, rows,
                       columns);
      for (Index row = 0; row < rows; row++) epilogue.apply(y, outputs_, pixel + row * width, columns, 0, outputs_);
    });
  });
}

// The sums for all outputs could be 36 times the weights, so a slab of outputs is finished at a time.
bool winograd_gradient(const Image& x, const Window& window, const Image& cotangent, const RowSink& finish) {
  constexpr Index kMostTiles = 128, kMostSums = 192 * 192;
  const Index inputs = x.channels, outputs = cotangent.channels, total = count_tiles(inputs, outputs, window, x.batch);
  if (total < 24) return false;
  const Window tiles = tiles_of(window);
  const Index slabs =
      std::min(ceil_div(inputs * outputs, total <= kMostTiles ? kMostSums : 4 * kMostSums), outputs / 16);
  const Index block = ceil_div(total, ceil_div(total, kMostTiles)),
              height = round_up(ceil_div(outputs, slabs), kTileRows);
  const Index x_row = odd_pitch(inputs), y_row = odd_pitch(height);
  const Index x_pitch = odd_pitch(block * x_row), y_pitch = odd_pitch(block * y_row), pitch = odd_pitch(height * x_row);
  const Buffer xs(kPoints * x_pitch), ys(kPoints * y_pitch), sums(kPoints * pitch);
  for (Index slab = 0; slab < slabs; slab++) {
    const Index start = outputs * slab / slabs;
    Image y = cotangent;
    y.data += start, y.channels = outputs * (slab + 1) / slabs - start;
    for (Index first = 0; first < total; first += block) {
      const Index count = std::min(block, total - first);
      parallel_for(count, 12.0 * count * (inputs + y.channels), [&](Index i) {
        if (slab == 0 || block < total) transform_tile(x, window, tiles, first + i, xs.data() + i * x_row, x_pitch);
        transform_cotangent(y, window, tiles, first + i, ys.data() + i * y_row, y_pitch);
      });
      parallel_for(kPoints, 2.0 * count * inputs * y.channels, [&](Index p) {
        const FlushSubnormals flush;
        outer_products(ys.data() + p * y_pitch, y_row, xs.data() + p * x_pitch, x_row, count, y.channels, inputs,
                       first > 0, sums.data() + p * pitch, x_row);
      });
    }
    parallel_ranges(y.channels, 12.0 * inputs, [&](Index first, Index last) {
      thread_local Scratch<float> room;
      float* taps = room.reserve(9 * x_row);
      for (Index output = first; output < last; output++) {
        restore_taps(sums.data() + output * x_row, pitch, inputs, taps, x_row);
        finish(start + output, taps, x_row);
      }
    });
  }
  return true;
}

}  // namespace graphrt
