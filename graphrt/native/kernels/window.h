// What convolutions and pools share. They work in three spatial dims; the leading ones of an image have size 1.
#pragma once

#include <array>
#include <span>

#include "base/tensor.h"

namespace graphrt {

// A window along one axis. Tap t of output i lies at i * stride + t * dilation - before.
struct Axis {
  Index size = 1, kernel = 1, stride = 1, dilation = 1, before = 0, count = 1;

  Index start(Index output) const { return output * stride - before; }
  Index reach() const { return (kernel - 1) * dilation; }
  bool holds(Index place) const { return 0 <= place && place < size; }
  bool covers(Index output) const { return start(output) >= 0 && start(output) + reach() < size; }

  // A bit for each of `count` inputs from `start` on that is not padding.
  uint32_t inside(Index start, Index count) const {
    const Index begin = std::clamp<Index>(-start, 0, count), end = std::clamp(size - start, begin, count);
    return (1u << end) - (1u << begin);
  }

  // The taps of an output that lie inside the input are those from the first up to the second.
  std::pair<Index, Index> taps_inside(Index output) const {
    if (covers(output)) return {0, kernel};
    const Index at = start(output), first = at >= 0 ? 0 : ceil_div(-at, dilation);
    return {first, at >= size ? 0 : std::min(kernel, ceil_div(size - at, dilation))};
  }
};

using Window = std::array<Axis, 3>;

// Whether each output sees just the input at its own place.
inline bool is_pointwise(const Window& window) {
  return std::all_of(window.begin(), window.end(), [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.count == axis.size;
  });
}

// Floats, or bfloat16 of which each two share a word.
struct Values {
  const float* data;
  bool is_rounded = false;
};

// [batch, channels, *space], whose channels have unit stride. If they are bfloat16, each two share a word, and the
// strides count those.
struct Image {
  explicit Image(const Tensor& x)
      : data(x.floats()),
        is_rounded(x.itemsize == 2),
        batch(x.shape[0]),
        channels(x.shape[1]),
        batch_stride(x.strides[0] >> is_rounded),
        channel_stride(x.strides[1]) {
    for (int place = 1; place <= x.rank() - 2; place++) strides[3 - place] = x.strides.from_end(place) >> is_rounded;
  }

  Index words() const { return channels >> is_rounded; }
  const float* at(Index sample, Index z, Index y, Index x) const {
    return data + sample * batch_stride + z * strides[0] + y * strides[1] + x * strides[2];
  }

  const float* data;
  bool is_rounded;
  Index batch, channels, batch_stride;
  Index channel_stride;  // Only `rounded_image` reads it.
  Index strides[3] = {};
};

// Images of one size and with equally many channels, which stand for their concatenation along those.
using Images = std::span<const Image>;

// A line is the outputs along the last axis.
struct Line {
  Line(const Window& window, Index index)
      : sample(index / window[1].count / window[0].count),
        z(index / window[1].count % window[0].count),
        y(index % window[1].count) {}

  static Index count(const Window& window, Index batch) { return batch * window[0].count * window[1].count; }

  Index sample, z, y;
};

// Call `visit(row, tap)` for each row of the input that the line's windows meet. `tap` counts over the first two axes.
template <class Visit>
INLINE void each_input_row(const Image& x, const Window& window, const Line& line, Visit visit) {
  const auto [first_z, last_z] = window[0].taps_inside(line.z);
  const auto [first_y, last_y] = window[1].taps_inside(line.y);
  for (Index z = first_z; z < last_z; z++) {
    for (Index y = first_y; y < last_y; y++) {
      visit(x.at(line.sample, window[0].start(line.z) + z * window[0].dilation,
                 window[1].start(line.y) + y * window[1].dilation, 0),
            z * window[1].kernel + y);
    }
  }
}

}  // namespace graphrt
