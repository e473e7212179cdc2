// Winograd's forms of a convolution. A tile of inputs and a filter are each transformed to values at a few points;
// those are multiplied point by point, which over all channels is one matrix product for each point; and the sums are
// transformed to a tile of outputs. Each axis of the image has a form of its own.
#pragma once

#include "kernels/conv.h"
#include "kernels/dot.h"

namespace graphrt {

template <int kCount>
using Vecs = std::array<Vec, kCount>;

constexpr float kSixth = 1.f / 6;

// An axis with a single tap.
struct OneTap {
  static constexpr int kTaps = 1, kStride = 1, kOutputs = 1, kPoints = 1;
  static INLINE Vecs<1> from_inputs(const Vecs<1>& d) { return d; }
  static INLINE Vecs<1> from_taps(const Vecs<1>& g) { return g; }
  static INLINE Vecs<1> to_outputs(const Vecs<1>& m) { return m; }
};

// F(4, 3), at the points 0, 1, -1, 2, -2 and infinity: 6 multiplications in place of 12.
struct ThreeTaps {
  static constexpr int kTaps = 3, kStride = 1, kOutputs = 4, kPoints = 6;

  static INLINE Vecs<6> from_inputs(const Vecs<6>& d) {
    const Vec even1 = d[4] - 4.f * d[2], odd1 = d[3] - 4.f * d[1], even2 = d[4] - d[2], odd2 = d[3] - d[1];
    return {even1 + 4.f * d[0] - d[2], even1 + odd1,       even1 - odd1,
            even2 + 2.f * odd2,        even2 - 2.f * odd2, d[5] - d[3] - 4.f * odd2};
  }
  static INLINE Vecs<6> from_taps(const Vecs<3>& g) {
    const Vec near = (g[0] + g[2]) * -kSixth, far = (g[0] * 0.25f + g[2]) * kSixth, odd = g[1] * kSixth;
    return {g[0] * 0.25f, near - odd, near + odd, far + 0.5f * odd, far - 0.5f * odd, g[2]};
  }
  static INLINE Vecs<4> to_outputs(const Vecs<6>& m) {
    const Vec sum1 = m[1] + m[2], gap1 = m[1] - m[2], sum2 = m[3] + m[4], gap2 = m[3] - m[4];
    return {m[0] + sum1 + sum2, gap1 + 2.f * gap2, sum1 + 4.f * sum2, gap1 + 8.f * gap2 + m[5]};
  }
};

// F(2, 3), at the points 0, 1, -1 and infinity: 4 multiplications in place of 6. It magnifies errors so little that its
// points can be rounded to bfloat16.
struct RoundedTaps {
  static constexpr int kTaps = 3, kStride = 1, kOutputs = 2, kPoints = 4;

  static INLINE Vecs<4> from_inputs(const Vecs<4>& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
  static INLINE Vecs<4> from_taps(const Vecs<3>& g) {
    const Vec even = (g[0] + g[2]) * 0.5f, odd = g[1] * 0.5f;
    return {g[0], even + odd, even - odd, g[2]};
  }
  static INLINE Vecs<2> to_outputs(const Vecs<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
};

// With a stride of 2, the outer taps see only the even inputs: F(4, 2), at the points 0, 1, -1, 2 and infinity. The
// middle tap multiplies the odd inputs as they are. That makes 9 multiplications in place of 12.
struct StridedTaps {
  static constexpr int kTaps = 3, kStride = 2, kOutputs = 4, kPoints = 9;

  static INLINE Vecs<9> from_inputs(const Vecs<9>& d) {
    const Vec outer = d[6] - d[2], inner = d[6] - d[4];
    return {2.f * (d[0] - d[4]) + outer, d[1], inner - 2.f * d[2], d[3], 2.f * (d[2] - d[4]) + inner, d[5], outer, d[7],
            d[8] - d[4] - 2.f * outer};
  }
  static INLINE Vecs<9> from_taps(const Vecs<3>& g) {
    return {g[0] * 0.5f, g[1], (g[0] + g[2]) * -0.5f, g[1], (g[2] - g[0]) * kSixth, g[1], (g[0] + 2.f * g[2]) * kSixth,
            g[1],        g[2]};
  }
  static INLINE Vecs<4> to_outputs(const Vecs<9>& m) {
    const Vec sum = m[2] + m[4], gap = m[2] - m[4];
    return {m[0] + m[1] + (sum + m[6]), m[3] + (gap + 2.f * m[6]), m[5] + (sum + 4.f * m[6]),
            m[7] + m[8] + (gap + 8.f * m[6])};
  }
};

// `put(i, j, value)` for each result of `along` on the rows of `get(i, j)`, and then of `down` on the columns.
template <int kRows, int kColumns, auto along, auto down, class Get, class Put>
INLINE void transform(Get get, Put put) {
  constexpr int kWidth = std::tuple_size_v<decltype(along({}))>;
  Vecs<kRows> half[kWidth];
  for (int i = 0; i < kRows; i++) {
    Vecs<kColumns> row;
    UNROLL
    for (int j = 0; j < kColumns; j++) row[j] = get(i, j);
    const auto values = along(row);
    UNROLL
    for (int j = 0; j < kWidth; j++) half[j][i] = values[j];
  }
  for (int j = 0; j < kWidth; j++) {
    const auto values = down(half[j]);
    UNROLL
    for (size_t i = 0; i < values.size(); i++) put(i, j, values[i]);
  }
}

// The tiles of a batch of images, with the form `Down` along the height and `Along` along the width.
template <class Down, class Along>
struct WinogradTiles {
  static constexpr Index kPoints = Down::kPoints * Along::kPoints;
  static constexpr bool kRounds = std::is_same_v<Along, RoundedTaps>;

  // Its first output, and how many of its outputs lie inside the result.
  struct Place {
    Index sample, top, left, rows, columns;
  };

  static bool suits(const Window& window) {
    const auto is = [](const Axis& axis, Index taps, Index stride) {
      return axis.kernel == taps && axis.stride == stride && axis.dilation == 1;
    };
    return window[0].size == 1 && is_pointwise({window[0]}) && is(window[1], Down::kTaps, Down::kStride) &&
           is(window[2], Along::kTaps, Along::kStride);
  }

  WinogradTiles(const Window& window, Index batch)
      : window(window),
        down(ceil_div(window[1].count, Down::kOutputs)),
        across(ceil_div(window[2].count, Along::kOutputs)),
        count(batch * down * across) {}

  Place place(Index index) const {
    const Index line = index / across, top = line % down * Down::kOutputs, left = index % across * Along::kOutputs;
    return {line / down, top, left, std::min<Index>(Down::kOutputs, window[1].count - top),
            std::min<Index>(Along::kOutputs, window[2].count - left)};
  }

  // Point p of the tile's inputs goes to to[p * pitch], in pairs if the form rounds.
  void transform_input(const Image& x, const Place& tile, float* to, Index pitch) const {
    const Index top = window[1].start(tile.top), left = window[2].start(tile.left);
    const uint32_t rows = window[1].inside(top, Down::kPoints), columns = window[2].inside(left, Along::kPoints);
    const Index offset = tile.sample * x.batch_stride + top * x.strides[1] + left * x.strides[2];
    const bool is_whole = rows + 1 == 1u << Down::kPoints && columns + 1 == 1u << Along::kPoints;
    constexpr std::array kKinds{from_inputs<true, false>, from_inputs<false, false>, from_inputs<true, true>,
                                from_inputs<false, true>};
    kKinds[2 * x.is_rounded + is_whole](x, offset, rows, columns, to, pitch);
  }

  Window window;
  Index down, across, count;

 private:
  template <bool kAtEdge, bool kIsRounded>
  static void from_inputs(const Image x, Index offset, uint32_t rows, uint32_t columns, float* to, Index pitch) {
    constexpr int kAdvance = Along::kOutputs * Along::kStride;
    for_channels(x.channels, [=](Index channel) ALWAYS {
      const auto get = [=](int i, int j) ALWAYS {
        const Index at = offset + (channel >> kIsRounded) + i * x.strides[1] + j * x.strides[2];
        if (j >= Along::kPoints - kAdvance && channel % (16 << kIsRounded) < kLanes) {  // What the next tile will add.
          prefetch(reinterpret_cast<uintptr_t>(x.data) + (at + kAdvance * x.strides[2]) * 4);
        }
        return !kAtEdge || (rows >> i & columns >> j & 1) ? load_values<kIsRounded>(x.data + at, 0) : Vec{};
      };
      const auto put = [=](Index i, Index j, Vec v) ALWAYS {
        float* const point = to + (i * Along::kPoints + j) * pitch;
        kRounds ? store_halves(point + channel / 2, BFloatDot::narrow(v)) : store(point + channel, v);
      };
      transform<Down::kPoints, Along::kPoints, Along::from_inputs, Down::from_inputs>(get, put);
    });
  }
};

}  // namespace graphrt
