#include "kernels/reduce.h"

#include <bit>
#include <span>

#include "base/halves.h"
#include "base/memory.h"
#include "base/threads.h"

namespace graphrt {
namespace {

struct Sum {
  static constexpr float kNeutral = 0;
  INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};

struct Max {
  static constexpr float kNeutral = -kInfinity;
  INLINE Vec operator()(Vec a, Vec b) const { return maximum(a, b); }
};

template <class Combine>
float reduce_run(const float* x, Index length, Combine combine) {
  const Vec neutral = splat(Combine::kNeutral);
  Vec totals[4] = {neutral, neutral, neutral, neutral};
  Index i = 0;
  for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
    UNROLL
    for (int j = 0; j < 4; j++) totals[j] = combine(totals[j], load(x + i + j * kLanes));
  }
  for (; i < length; i += kLanes) totals[0] = combine(totals[0], keep(load(x + i, length - i), length - i, neutral[0]));
  return fold_lanes(combine(combine(totals[0], totals[1]), combine(totals[2], totals[3])), combine);
}

template <class Combine>
void reduce_rows(const float* x, Index rows, Index stride, Index columns, float divisor, float* y, Combine combine) {
  for_vectors(columns, [&](Index i, Index lanes) ALWAYS {
    Vec even = splat(Combine::kNeutral), odd = even;
    Index row = 0;
    for (; row + 2 <= rows; row += 2) {
      even = combine(even, load(x + row * stride + i, lanes));
      odd = combine(odd, load(x + (row + 1) * stride + i, lanes));
    }
    if (row < rows) even = combine(even, load(x + row * stride + i, lanes));
    store(y + i, combine(even, odd) / divisor, lanes);
  });
}

// Each part of the length is reduced by itself, and then the parts' results are.
template <class Combine>
void reduce_in_parts(const float* x, Folded folded, float divisor, float* y) {
  const Index length = folded.length, inner = folded.inner, width = std::min<Index>(inner, 1024);
  const Index part = inner == 1 ? 2048 : std::clamp<Index>(4096 / width, 16, 128), parts = ceil_div(length, part);
  const Index across = ceil_div(inner, width);
  const Buffer partial = parts > 1 ? Buffer(folded.outer * parts * inner) : Buffer();
  const float last_divisor = parts > 1 ? 1 : divisor;
  const double cycles = 20 + 0.3 * std::min(part, length) * width;
  parallel_ranges(folded.outer * parts * across, cycles, [&](Index first, Index last) {
    for (Index task = first; task < last; task++) {
      const Index column = task % across * width, index = task / across, start = index % parts * part;
      const float* from = x + (index / parts * length + start) * inner + column;
      float* to = (parts > 1 ? partial.data() : y) + index * inner + column;
      const Index count = std::min(part, length - start);
      if (inner == 1) {
        *to = reduce_run(from, count, Combine()) / last_divisor;
      } else {
        reduce_rows(from, count, inner, std::min(width, inner - column), last_divisor, to, Combine());
      }
    }
  });
  if (parts > 1) reduce_in_parts<Combine>(partial.data(), {folded.outer, parts, inner}, divisor, y);
}

// Of each two bfloat16 that share a word.
struct MaxOfPairs {
  static constexpr uint32_t kNeutral = 0xFF80FF80u;
  INLINE Vec operator()(Vec a, Vec b) const {
    const Vec high = maximum(from_bits(bits_of(a) & 0xFFFF0000u), from_bits(bits_of(b) & 0xFFFF0000u));
    return from_bits(bits_of(high) | bits_of(maximum(from_bits(bits_of(a) << 16), from_bits(bits_of(b) << 16))) >> 16);
  }
};

template <class Combine>
void pool_output(std::span<const float* const> rows, Index offset, Index taps, Index step, Index channels,
                 float divisor, float* y) {
  for_vectors(channels, [&](Index channel, Index lanes) ALWAYS {
    Vec total = from_bits(BitsVec{} + std::bit_cast<uint32_t>(Combine::kNeutral));
    for (const float* row : rows) {
      for (Index tap = 0; tap < taps; tap++) total = Combine()(total, load(row + offset + tap * step + channel, lanes));
    }
    store(y + channel, divisor == 1 ? total : total / divisor, lanes);
  });
}

}  // namespace

void reduce(const float* x, Folded folded, Reduction reduction, float* y) {
  if (reduction == Reduction::kMax) return reduce_in_parts<Max>(x, folded, 1, y);
  reduce_in_parts<Sum>(x, folded, reduction == Reduction::kMean ? folded.length : 1, y);
}

void pool(const Image& x, const Window& window, Reduction reduction, const std::array<const float*, 3>& counts,
          float* y) {
  constexpr Index kStretch = 64;
  const Axis& axis = window[2];
  const Index most_rows = std::min(window[0].kernel, window[0].size) * std::min(window[1].kernel, window[1].size);
  const Index stretches = ceil_div(axis.count, kStretch);
  const double cycles = (4.0 + most_rows * axis.kernel) * std::min(kStretch, axis.count) * ceil_div(x.channels, kLanes);
  const auto output = x.is_rounded                   ? pool_output<MaxOfPairs>
                      : reduction == Reduction::kMax ? pool_output<Max>
                                                     : pool_output<Sum>;
  parallel_ranges(Line::count(window, x.batch) * stretches, cycles, [&](Index first_task, Index last_task) {
    thread_local Scratch<const float*> room;
    const float** rows = room.reserve(most_rows);
    for (Index task = first_task; task < last_task; task++) {
      const Index index = task / stretches, first = task % stretches * kStretch;
      const Line line(window, index);
      size_t found = 0;
      each_input_row(x, window, line, [&](const float* row, Index) { rows[found++] = row; });
      for (Index at = first; at < std::min(first + kStretch, axis.count); at++) {
        const auto [begin, end] = axis.taps_inside(at);
        const Index offset = begin < end ? (axis.start(at) + begin * axis.dilation) * x.strides[2] : 0;
        const float divisor = reduction == Reduction::kMean ? counts[0][line.z] * counts[1][line.y] * counts[2][at] : 1;
        output({rows, found}, offset, end - begin, axis.dilation * x.strides[2], x.words(), divisor,
               y + (index * axis.count + at) * x.words());
      }
    }
  });
}

}  // namespace graphrt
