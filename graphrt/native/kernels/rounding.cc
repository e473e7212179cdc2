#include "kernels/rounding.h"

#include "base/threads.h"
#include "kernels/dot.h"

namespace graphrt {
namespace {

// Pixels of three floats become two words each.
void round_colours(const float* from, Index pixels, float* to) {
  IntVec places;
  UNROLL
  for (int lane = 0; lane < kLanes; lane++) places[lane] = lane % 4 == 3 ? kLanes : lane / 4 * 3 + lane % 4;
  for_vectors(4 * pixels, [=](Index i, Index lanes) ALWAYS {
    const Vec spread = shuffle(load(from + i / 4 * 3, lanes / 4 * 3), Vec{}, places);
    store_halves(to + i / 2, BFloatDot::narrow(spread), lanes);
  });
}

// The same where each colour is a plane.
void round_planes(const float* from, Index pitch, Index pixels, float* to) {
  IntVec places;
  UNROLL
  for (int lane = 0; lane < kLanes; lane++) places[lane] = lane / 2 + lane % 2 * kLanes;
  for_vectors(pixels, [=](Index i, Index lanes) ALWAYS {
    const Vec first = BFloatDot::interleave(load(from + i, lanes), load(from + pitch + i, lanes));
    const Vec second = BFloatDot::interleave(load(from + 2 * pitch + i, lanes), Vec{});
    store(to + 2 * i, shuffle(first, second, places), 2 * lanes);
    if (2 * lanes > kLanes)
      store(to + 2 * i + kLanes, shuffle(first, second, places + int{kLanes / 2}), 2 * lanes - kLanes);
  });
}

// Neighbouring pixels of one line. They become `words` each.
void round_pixels(Images x, const Line& line, Index first, Index count, Index words, float* to) {
  const auto start_of = [&](const Image& part) { return part.at(line.sample, line.z, line.y, first); };
  if (x.size() == 1 && x[0].channels == 3) {
    if (x[0].channel_stride != 1) return round_planes(start_of(x[0]), x[0].channel_stride, count, to);
    if (x[0].strides[2] == 3) return round_colours(start_of(x[0]), count, to);
  }
  for (Index i = 1; i <= count; i++) to[i * words - 1] = 0;
  for (uint16_t* halves = reinterpret_cast<uint16_t*>(to); const Image& part : x) {
    if (!part.is_rounded) round_to_bfloat16(start_of(part), part.strides[2], count, part.channels, halves, 2 * words);
    for (Index i = 0; part.is_rounded && i < count; i++) {
      copy_floats(start_of(part) + i * part.strides[2], part.words(), reinterpret_cast<float*>(halves) + i * words);
    }
    halves += part.channels;
  }
}

}  // namespace

void round_to_bfloat16(const float* from, Index stride, Index rows, Index columns, uint16_t* to, Index to_stride) {
  if (stride == columns && to_stride == columns) return round_run(from, rows * columns, to);
  for (Index row = 0; row < rows; row++) round_run(from + row * stride, columns, to + row * to_stride);
}

Held rounded_image(Images x, const Window& window) {
  Index channels = 0;
  for (const Image& part : x) channels += part.channels;
  Window whole;
  for (int i = 0; i < 3; i++) whole[i].count = window[i].size;
  const Index width = window[2].size, words = ceil_div(channels, 2);
  const Index stretch = std::min(width, ceil_div(4096, words)), stretches = ceil_div(width, stretch);
  Held y({x[0].batch, 2 * words, window[0].size, window[1].size, width}, channels_last(5), 2);
  parallel_ranges(Line::count(whole, x[0].batch) * stretches, 0.4 * stretch * words, [&](Index begin, Index end) {
    for (Index task = begin; task < end; task++) {
      const Index line = task / stretches, first = task % stretches * stretch;
      round_pixels(x, Line(whole, line), first, std::min(stretch, width - first), words,
                   y.floats() + (line * width + first) * words);
    }
  });
  return y;
}

}  // namespace graphrt
