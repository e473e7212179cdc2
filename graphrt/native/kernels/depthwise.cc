// Depthwise convolution: a vector of channels at a time, for several neighbouring outputs.
#include "base/simd.h"
#include "base/threads.h"
#include "kernels/conv.h"
#include "kernels/finishing.h"

namespace graphrt {
namespace {

constexpr Index kOutputs = 8;

using Job = DepthwiseLine;

// Each input is loaded once, and added to all the outputs that see it. At an edge, `inside` has a bit for each input.
template <int kTaps, int kStride, bool kAtEdge, bool kIsRounded>
INLINE void slide(const Job& job, Index start, Index channel, uint32_t inside, Vec (&sums)[kOutputs]) {
  for (const InputRow& row : job.rows) {
    Vec weights[kTaps];
    UNROLL
    for (int tap = 0; tap < kTaps; tap++) weights[tap] = load(row.weights + tap * job.pitch + channel);
    uintptr_t at = reinterpret_cast<uintptr_t>(row.x + (channel >> kIsRounded)) +
                   start * job.step * 4;  // It may start in the padding.
    UNROLL
    for (int place = 0; place < (kOutputs - 1) * kStride + kTaps; place++, at += job.step * 4) {
      if (kAtEdge && !(inside >> place & 1)) continue;
      const Vec x = load_values<kIsRounded>(reinterpret_cast<const float*>(at), 0);
      UNROLL
      for (int tap = 0; tap < kTaps; tap++) {
        const int output = (place - tap) / kStride;
        if (place >= tap && (place - tap) % kStride == 0 && output < kOutputs) sums[output] += x * weights[tap];
      }
    }
  }
}

template <int kTaps, int kStride, bool kAtEdge, bool kIsRounded>
void sliding_outputs(const Job job, Index start, uint32_t inside, Index count, const Finish& finish, float* y) {
  for_channels(job.channels, [&](Index channel) ALWAYS {
    Vec sums[1][kOutputs];
    UNROLL
    for (Vec& sum : sums[0]) sum = job.bias ? load(job.bias + channel) : Vec{};
    slide<kTaps, kStride, kAtEdge, kIsRounded>(job, start, channel, inside, sums[0]);
    finish_pixels(sums, finish, kAtEdge ? count : kOutputs, channel, kLanes, y, job.channels);
  });
}

template <int kTaps, int kStride, bool kIsRounded>
void usual_outputs(const Job& job, Index first, Index count, const Finish& finish, float* y) {
  constexpr Index kInputs = (kOutputs - 1) * kStride + kTaps;
  const Index start = job.axis.start(first);
  const uint32_t inside = job.axis.inside(start, kInputs);
  if (count == kOutputs && inside + 1 == 1u << kInputs)
    return sliding_outputs<kTaps, kStride, false, kIsRounded>(job, start, 0, count, finish, y);
  sliding_outputs<kTaps, kStride, true, kIsRounded>(job, start, inside, count, finish, y);
}

template <bool kIsRounded>
void any_outputs(const Job& job, Index first, Index count, const Finish& finish, float* y) {
  const Axis axis = job.axis;
  for_vectors(job.channels, [&](Index channel, Index lanes) ALWAYS {
    Vec sums[1][kOutputs];
    UNROLL
    for (Vec& sum : sums[0]) sum = job.bias ? load(job.bias + channel, lanes) : Vec{};
    for (const InputRow& row : job.rows) {
      for (Index tap = 0; tap < axis.kernel; tap++) {
        const Vec weights = load(row.weights + tap * job.pitch + channel, lanes);
        UNROLL
        for (int i = 0; i < kOutputs; i++) {
          const Index place = axis.start(first + i) + tap * axis.dilation;
          if (axis.holds(place))
            sums[0][i] += load_values<kIsRounded>(row.x + place * job.step, channel, lanes) * weights;
        }
      }
    }
    finish_pixels(sums, finish, count, channel, lanes, y, job.channels);
  });
}

template <bool kIsRounded>
auto choose_outputs(const Axis& axis, Index channels) {
  if (channels >= kLanes && axis.dilation == 1 && axis.stride <= 2) {
    if (axis.kernel == 3) return axis.stride == 1 ? usual_outputs<3, 1, kIsRounded> : usual_outputs<3, 2, kIsRounded>;
    if (axis.kernel == 5) return axis.stride == 1 ? usual_outputs<5, 1, kIsRounded> : usual_outputs<5, 2, kIsRounded>;
    if (axis.kernel == 7) return axis.stride == 1 ? usual_outputs<7, 1, kIsRounded> : usual_outputs<7, 2, kIsRounded>;
    if (axis.kernel == 9 && axis.stride == 1) return usual_outputs<9, 1, kIsRounded>;
  }
  return any_outputs<kIsRounded>;
}

}  // namespace

Index DepthwiseLine::stretch(Index channels) { return round_up(ceil_div(2048, channels), kOutputs); }

void DepthwiseLine::convolve(Index first, Index last, const Finish& finish, float* y) const {
  const auto outputs = (is_rounded ? choose_outputs<true> : choose_outputs<false>)(axis, channels);
  for (Index at = first; at < last; at += kOutputs, y += kOutputs * channels) {
    outputs(*this, at, std::min(kOutputs, last - at), finish.from(at - first), y);
  }
}

void convolve_depthwise(const Image& x, const Window& window, const Depthwise& layer, float* y) {
  const Axis& axis = window[2];
  const Index channels = x.channels, most_rows = window[0].kernel * window[1].kernel;
  const Index stretch = DepthwiseLine::stretch(channels), stretches = ceil_div(axis.count, stretch);
  const double cycles = std::min(stretch, axis.count) * ceil_div(channels, kLanes) * (4.0 + most_rows * axis.kernel);
  parallel_ranges(Line::count(window, x.batch) * stretches, cycles, [&](Index first_task, Index last_task) {
    const FlushSubnormals flush;
    thread_local Scratch<InputRow> room;
    InputRow* rows = room.reserve(most_rows);
    for (Index task = first_task; task < last_task; task++) {
      const Index line = task / stretches, first = task % stretches * stretch;
      const Index last = std::min(first + stretch, axis.count), pixel = line * axis.count + first;
      size_t found = 0;
      each_input_row(x, window, Line(window, line), [&](const float* row, Index tap) {
        rows[found++] = {row, layer.weights + tap * axis.kernel * layer.pitch};
      });
      const DepthwiseLine outputs{{rows, found}, axis, channels, x.strides[2], layer.pitch, layer.bias, x.is_rounded};
      const Finish finish = layer.epilogue.finish_at(pixel, 0);
      outputs.convolve(first, last, finish, y + pixel * channels);
      layer.epilogue.apply(y, channels, pixel, last - first, 0, channels, finish.steps());
    }
  });
}

}  // namespace graphrt
