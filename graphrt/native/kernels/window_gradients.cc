// The backward passes of depthwise convolution and of pools: a vector of channels at a time.
#include <vector>

#include "base/memory.h"
#include "base/simd.h"
#include "base/threads.h"
#include "kernels/gradients.h"

namespace graphrt {
namespace {

// Add what one row of the input and one line of cotangents give to taps `tap` onwards of that row.
template <int kTaps>
void add_taps(const float* row, const float* cotangent, const Axis axis, Index tap, Index channels, float* sums) {
  // The channels' stride hides the order of reading from the processor, so what follows both rows is fetched by hand.
  uintptr_t next_row = reinterpret_cast<uintptr_t>(row + axis.size * channels);
  uintptr_t next_line = reinterpret_cast<uintptr_t>(cotangent + axis.count * channels);
  for_vectors(channels, [&](Index channel, Index lanes) ALWAYS {
    Vec totals[kTaps] = {};
    for (Index at = 0, start = tap * axis.dilation - axis.before; at < axis.count; at++, start += axis.stride) {
      const Vec g = load(cotangent + at * channels + channel, lanes);
      __builtin_prefetch(reinterpret_cast<const void*>(next_row += axis.stride * sizeof(Vec)), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(next_line += sizeof(Vec)), 0, 2);
      auto add = [&](bool at_edge) ALWAYS {
        UNROLL
        for (int t = 0; t < kTaps; t++) {
          const Index place = start + t * axis.dilation;
          if (!at_edge || axis.holds(place)) totals[t] += g * load(row + place * channels + channel, lanes);
        }
      };
      start >= 0 && start + (kTaps - 1) * axis.dilation < axis.size ? add(false) : add(true);
    }
    UNROLL
    for (int t = 0; t < kTaps; t++) {
      float* to = sums + (tap + t) * channels + channel;
      store(to, load(to, lanes) + totals[t], lanes);
    }
  });
}

struct Reader {
  Index output, tap;
};

// For each input along an axis, the windows that hold it.
std::vector<std::vector<Reader>> readers_along(const Axis& axis) {
  std::vector<std::vector<Reader>> readers(axis.size);
  for (Index output = 0; output < axis.count; output++) {
    for (auto [tap, end] = axis.taps_inside(output); tap < end; tap++) {
      readers[axis.start(output) + tap * axis.dilation].push_back({output, tap});
    }
  }
  return readers;
}

// One window of a pool. `places` are the offsets of its inputs.
void unpool(std::span<const Index> places, const float* x, const float* y, const float* cotangent, Index channels,
            bool is_max, float* for_x) {
  for_vectors(channels, [&](Index channel, Index lanes) ALWAYS {
    Vec left = load(cotangent + channel, lanes);
    const Vec top = load(y + channel, lanes);
    for (Index place : places) {
      const Vec value = load(x + place + channel, lanes);
      const IntVec wins = (value == top) | (value != value);
      float* to = for_x + place + channel;
      store(to, load(to, lanes) + (is_max ? (wins ? left : Vec{}) : left), lanes);
      if (is_max) left = wins ? Vec{} : left;
    }
  });
}

}  // namespace

void depthwise_gradient(const Image& x, const Window& window, const float* cotangent, float* for_weights) {
  constexpr std::array kAdders = {add_taps<1>, add_taps<3>, add_taps<5>, add_taps<7>};
  const Axis& axis = window[2];
  const Index channels = x.channels, size = window[0].kernel * window[1].kernel * axis.kernel * channels;
  const Index lines = Line::count(window, x.batch), parts = std::min<Index>(lines, 8 * thread_count());
  const Buffer partial(parts * size);
  parallel_for(parts, 1.0 * lines * axis.count * size / kLanes, [&](Index part) {
    const FlushSubnormals flush;
    float* sums = std::fill_n(partial.data() + part * size, size, 0.f) - size;
    for (Index line = lines * part / parts; line < lines * (part + 1) / parts; line++) {
      each_input_row(x, window, Line(window, line), [&](const float* row, Index above) {
        for (Index tap = 0, pairs; tap < axis.kernel; tap += 2 * pairs + 1) {
          pairs = std::min<Index>(3, (axis.kernel - tap - 1) / 2);
          kAdders[pairs](row, cotangent + line * axis.count * channels, axis, tap, channels,
                         sums + above * axis.kernel * channels);
        }
      });
    }
  });
  reduce(partial.data(), {1, parts, size}, Reduction::kSum, for_weights);
}

void spread_depthwise(const Image& y, const Window& window, const float* weights, const float* bias,
                      const Epilogue& epilogue, float* x) {
  const std::array readers = {readers_along(window[0]), readers_along(window[1]), readers_along(window[2])};
  const Index channels = y.channels, width = window[2].size, height = window[1].size, depth = window[0].size;
  parallel_ranges(y.batch * depth * height, 1.0 * width * channels, [&](Index first, Index last) {
    const FlushSubnormals flush;
    std::vector<std::pair<const float*, const float*>> rows;  // Of `y`, each with its weights.
    for (Index line = first; line < last; line++) {
      rows.clear();
      for (const Reader& z : readers[0][line / height % depth]) {
        for (const Reader& row : readers[1][line % height]) {
          rows.emplace_back(y.at(line / height / depth, z.output, row.output, 0),
                            weights + (z.tap * window[1].kernel + row.tap) * window[2].kernel * channels);
        }
      }
      for (Index at = 0; at < width; at++) {
        float* out = x + (line * width + at) * channels;
        for_vectors(channels, [&](Index i, Index n) { store(out + i, bias ? load(bias + i, n) : Vec{}, n); });
        for (const auto& [row, taps] : rows) {
          for (const auto [output, tap] : readers[2][at]) {
            const float *from = row + output * channels, *own = taps + tap * channels;
            for_vectors(channels, [&](Index i, Index n) ALWAYS {
              store(out + i, load(out + i, n) + load(from + i, n) * load(own + i, n), n);
            });
          }
        }
      }
      epilogue.apply(x, channels, line * width, width, 0, channels);
    }
  });
}

// Windows overlap, so a task is a whole sample.
void pool_gradient(const float* cotangent, const Image& x, const Window& window, Reduction reduction, const float* y,
                   float* for_x) {
  const Axis& axis = window[2];
  const Index lines = Line::count(window, 1);
  parallel_for(x.batch, 1.0 * x.batch * x.batch_stride, [&](Index sample) {
    std::fill_n(for_x + sample * x.batch_stride, x.batch_stride, 0.f);
    std::vector<Index> rows, places;
    for (Index line = sample * lines; line < (sample + 1) * lines; line++) {
      rows.clear();
      each_input_row(x, window, Line(window, line), [&](const float* row, Index) { rows.push_back(row - x.data); });
      for (Index at = 0; at < axis.count; at++) {
        places.clear();
        for (Index row : rows) {
          for (auto [tap, end] = axis.taps_inside(at); tap < end; tap++) {
            places.push_back(row + (axis.start(at) + tap * axis.dilation) * x.channels);
          }
        }
        const Index pixel = (line * axis.count + at) * x.channels;
        unpool(places, x.data, y + pixel, cotangent + pixel, x.channels, reduction == Reduction::kMax, for_x);
      }
    }
  });
}

}  // namespace graphrt
