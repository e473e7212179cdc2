// The gradient for the weights of a convolution of 3x3, by the transposes of Winograd's transforms.
#include "base/threads.h"
#include "kernels/gradients.h"
#include "kernels/outer.h"
#include "kernels/winograd.h"

namespace graphrt {
namespace {

using Tiles = WinogradTiles<ThreeTaps, ThreeTaps>;
constexpr Index kSide = ThreeTaps::kPoints, kPoints = Tiles::kPoints;

INLINE Vecs<3> to_taps(const Vecs<6>& s) {
  const Vec near = (s[1] + s[2]) * -kSixth, far = (s[3] + s[4]) * kSixth;
  return {(s[0] + far) * 0.25f + near, (s[2] - s[1] + (s[3] - s[4]) * 0.5f) * kSixth, near + far + s[5]};
}

INLINE Vecs<6> from_outputs(const Vecs<4>& y) {
  const Vec even1 = y[0] + y[2], odd1 = y[1] + y[3], even2 = y[0] + 4.f * y[2], odd2 = 2.f * y[1] + 8.f * y[3];
  return {y[0], even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, y[3]};
}

template <bool kIsRounded>
void transform_cotangent(const Image& y, const Tiles::Place tile, float* to, Index pitch) {
  for_channels(y.channels, [&](Index channel) ALWAYS {
    const auto get = [&](int i, int j) ALWAYS {
      if (i >= tile.rows || j >= tile.columns) return Vec{};
      const float* pixel = y.at(tile.sample, 0, tile.top + i, tile.left + j);
      prefetch(reinterpret_cast<uintptr_t>(pixel) +
               (4 * y.strides[2] + (channel >> kIsRounded)) * 4);  // For the next tile.
      return load_values<kIsRounded>(pixel, channel);
    };
    const auto put = [=](Index i, Index j, Vec v) ALWAYS { store(to + (i * kSide + j) * pitch + channel, v); };
    transform<4, 4, from_outputs, from_outputs>(get, put);
  });
}

// One output's sums at the 36 points become those for its 9 taps. All rows have room for whole vectors.
void restore_taps(const float* from, Index pitch, Index inputs, float* to, Index to_pitch) {
  for (Index input = 0; input < inputs; input += kLanes) {
    const auto get = [=](int i, int j) ALWAYS { return load(from + (i * kSide + j) * pitch + input); };
    const auto put = [=](Index i, Index j, Vec v) ALWAYS { store(to + (3 * i + j) * to_pitch + input, v); };
    transform<kSide, kSide, to_taps, to_taps>(get, put);
  }
}

}  // namespace

// The sums for all outputs could be 36 times the weights, so a slab of outputs is finished at a time.
bool winograd_gradient(const Image& x, const Window& window, const Image& cotangent, const RowSink& finish) {
  constexpr Index kMostTiles = 128, kMostSums = 192 * 192;
  const Tiles tiles(window, x.batch);
  const Index inputs = x.channels, outputs = cotangent.channels, total = tiles.count;
  if (!Tiles::suits(window) || std::min(inputs, outputs) < 16 || total < 24) return false;
  if (std::min(window[1].count, window[2].count) < ThreeTaps::kOutputs) return false;
  const Index slabs =
      std::min(ceil_div(inputs * outputs, total <= kMostTiles ? kMostSums : 4 * kMostSums), outputs / 16);
  const Index block = ceil_div(total, ceil_div(total, kMostTiles)),
              height = round_up(ceil_div(outputs, slabs) + 2, kTileRows);
  const Index x_row = odd_pitch(inputs), y_row = odd_pitch(height);
  const Index x_pitch = odd_pitch(block * x_row), y_pitch = odd_pitch(block * y_row), pitch = odd_pitch(height * x_row);
  const Buffer xs(kPoints * x_pitch), ys(kPoints * y_pitch), sums(kPoints * pitch);
  for (Index slab = 0; slab < slabs; slab++) {
    const auto start_of = [&](Index i) { return i == slabs ? outputs : outputs / 2 * i / slabs * 2; };  // Of a pair.
    const Index start = start_of(slab);
    Image y = cotangent;
    y.data += start >> y.is_rounded, y.channels = start_of(slab + 1) - start;
    for (Index first = 0; first < total; first += block) {
      const Index count = std::min(block, total - first);
      parallel_for(count, 12.0 * count * (inputs + y.channels), [&](Index i) {
        const Tiles::Place place = tiles.place(first + i);
        if (slab == 0 || block < total) tiles.transform_input(x, place, xs.data() + i * x_row, x_pitch);
        (y.is_rounded ? transform_cotangent<true> : transform_cotangent<false>)(y, place, ys.data() + i * y_row,
                                                                                y_pitch);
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
