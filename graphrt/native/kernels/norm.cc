#include "kernels/norm.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"
#include "base/threads.h"
#include "kernels/finishing.h"
#include "kernels/softmax.h"

namespace graphrt {
namespace {

constexpr int kChains = 4;  // Of sums that do not wait for each other.

// The sum of `term(index, lanes)` along a row. A long row is summed in parts, which keeps the error small.
template <class Term>
INLINE float sum_along(Index length, Term term) {
  constexpr Index kPart = 128 * kLanes;
  double total = 0;
  for (Index start = 0; start < length; start += kPart) {
    const Index end = std::min(start + kPart, length);
    Vec sums[kChains] = {};
    Index i = start;
    for (; i + kChains * kLanes <= end; i += kChains * kLanes) {
      UNROLL
      for (int j = 0; j < kChains; j++) sums[j] += term(i + j * kLanes, kLanes);
    }
    for (; i < end; i += kLanes) sums[0] += keep(term(i, end - i), end - i, 0);
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

// The largest term of the sum is 1, and would round the others away. So it is left to log1p to add.
void log_softmax_row(const float* x, Index length, float* y) {
  const float top = largest(x, length);
  const float ties =
      sum_along(length, [&](Index i, Index lanes) { return load(x + i, lanes) == top ? splat(1) : Vec{}; });
  const float others = sum_along(length, [&](Index i, Index lanes) {
    const Vec shifted = load(x + i, lanes) - top;
    return shifted == 0.f ? Vec{} : quick_exp(shifted);
  });
  const float log_total = std::log1p(others + (ties - 1));
  for_vectors(length, [&](Index i, Index lanes) { store(y + i, load(x + i, lanes) - top - log_total, lanes); });
}

template <class Row>
void each_row(Index rows, Index length, double cycles, Row row) {
  parallel_ranges(rows, 50 + cycles * length / kLanes, [&](Index first, Index last) {
    for (Index i = first; i < last; i++) row(i * length);
  });
}

constexpr Index kMostRowsTogether = 8;

// Each stage is taken for all the rows, so that none waits for its sums.
void normalize_rows(const float* x, Index rows, Index length, bool centre, float epsilon, const float* scale,
                    const float* bias, float* y) {
  float means[kMostRowsTogether] = {}, inverses[kMostRowsTogether];
  for (Index row = 0; centre && row < rows; row++) {
    means[row] = sum_along(length, [=](Index i, Index lanes) { return load(x + row * length + i, lanes); }) / length;
  }
  for (Index row = 0; row < rows; row++) {
    const float squares = sum_along(length, [=, mean = means[row]](Index i, Index lanes) {
      prefetch(reinterpret_cast<uintptr_t>(x + row * length + i) + rows * length * 4);
      const Vec centred = load(x + row * length + i, lanes) - mean;
      return centred * centred;
    });
    inverses[row] = 1 / std::sqrt(squares / length + epsilon);
  }
  for (Index row = 0; row < rows; row++, x += length, y += length) {
    for_vectors(length, [=, mean = means[row], inverse = inverses[row]](Index i, Index lanes) ALWAYS {
      Vec v = (load(x + i, lanes) - mean) * inverse;
      if (scale) v *= load(scale + i, lanes);
      store(y + i, bias ? v + load(bias + i, lanes) : v, lanes);
    });
  }
}

// Each channel's mean over a few pixels, and the sum of its squared distances from that.
void moments(const float* x, Index pixels, Index channels, float* means, float* squares) {
  std::fill_n(means, channels, 0.f), std::fill_n(squares, channels, 0.f);
  const auto add = [=](float* sums, auto term) {
    for (const float* row = x; row < x + pixels * channels; row += channels) {
      for_vectors(channels, [=](Index i, Index lanes) ALWAYS {
        store(sums + i, load(sums + i, lanes) + term(load(row + i, lanes), i, lanes), lanes);
      });
    }
  };
  add(means, [](Vec v, Index, Index) { return v; });
  for (Index i = 0; i < channels; i++) means[i] /= pixels;
  add(squares,
      [=](Vec v, Index i, Index lanes) { return (v - load(means + i, lanes)) * (v - load(means + i, lanes)); });
}

// `terms` are each channel's mean, and then each one's factor.
void standardize(const float* x, Index pixels, Index channels, const float* terms, const float* bias,
                 const Finish& finish, float* y) {
  constexpr int kPixels = 8;
  for (Index first = 0; first < pixels; first += kPixels) {
    const Index count = std::min<Index>(kPixels, pixels - first);
    const Finish own = finish.from(first);
    for_vectors(channels, [&](Index i, Index lanes) ALWAYS {
      const Vec mean = load(terms + i, lanes), factor = load(terms + channels + i, lanes),
                shift = bias ? load(bias + i, lanes) : splat(-0.f);
      Vec values[1][kPixels] = {};
      UNROLL
      for (int j = 0; j < kPixels; j++) {
        const float* from = x + (first + j) * channels + i;
        prefetch(reinterpret_cast<uintptr_t>(from) + kPixels * channels * 4);
        if (j < count) values[0][j] = (load(from, lanes) - mean) * factor + shift;
      }
      finish_pixels(values, own, count, i, lanes, y + first * channels, channels);
    });
  }
}

}  // namespace

void softmax(const float* x, Index rows, Index length, float* y) {
  each_row(rows, length, 10, [=](Index at) {
    const FlushSubnormals flush;
    scale_row(y + at, length, 1 / exponentiate_row(x + at, length, largest(x + at, length), y + at));
  });
}

void log_softmax(const float* x, Index rows, Index length, float* y) {
  each_row(rows, length, 12, [=](Index at) { log_softmax_row(x + at, length, y + at); });
}

void normalize(const float* x, Index rows, Index length, bool centre, float epsilon, const float* scale,
               const float* bias, float* y) {
  const Index together = std::clamp<Index>(4096 / length, 1, kMostRowsTogether);
  parallel_ranges(ceil_div(rows, together), together * (20 + 4.0 * length / kLanes), [=](Index first, Index last) {
    for (Index row = first * together; row < std::min(rows, last * together); row += together) {
      normalize_rows(x + row * length, std::min(together, rows - row), length, centre, epsilon, scale, bias,
                     y + row * length);
    }
  });
}

// The moments of parts that fit the cache are merged in double precision, so `x` comes from memory only twice.
void normalize_groups(const float* x, Index batch, Index pixels, Index channels, Index groups, float epsilon,
                      const float* scale, const float* bias, const Epilogue& epilogue, float* y) {
  const Index part = std::clamp<Index>(32768 / channels, 32, 256), parts = ceil_div(pixels, part),
              each = channels / groups;
  const Buffer found(batch * parts * 2 * channels), terms(batch * 2 * channels);
  const auto pixels_of = [=](Index task) { return std::min(part, pixels - task % parts * part); };
  const auto start_of = [=](Index task) { return (task / parts * pixels + task % parts * part) * channels; };
  parallel_for(batch * parts, 0.5 * batch * pixels * channels, [&](Index task) {
    float* own = found.data() + task * 2 * channels;
    moments(x + start_of(task), pixels_of(task), channels, own, own + channels);
  });
  parallel_ranges(batch * groups, 6.0 * parts * each, [&](Index first, Index last) {
    for (Index index = first; index < last; index++) {
      const Index sample = index / groups, begin = index % groups * each;
      const auto average = [&](auto term) {
        double total = 0;
        for (Index task = 0; task < parts; task++) {
          const float* own = found.data() + (sample * parts + task) * 2 * channels;
          const double count = std::min(part, pixels - task * part);
          for (Index i = begin; i < begin + each; i++) total += term(count, own[i], own[channels + i]);
        }
        return total / (pixels * each);
      };
      const double mean = average([](double count, double own, double) { return count * own; });
      const double variance = average(
          [=](double count, double own, double squares) { return squares + count * (own - mean) * (own - mean); });
      float* own = terms.data() + sample * 2 * channels;
      for (Index i = begin; i < begin + each; i++) {
        own[i] = mean, own[channels + i] = (scale ? scale[i] : 1) / std::sqrt(variance + epsilon);
      }
    }
  });
  parallel_for(batch * parts, 0.5 * batch * pixels * channels, [&](Index task) {
    const float* own = terms.data() + task / parts * 2 * channels;
    const Index first = start_of(task) / channels, count = pixels_of(task);
    const Finish finish = epilogue.finish_at(first, 0);
    standardize(x + start_of(task), count, channels, own, bias, finish, y + start_of(task));
    epilogue.apply(y, channels, first, count, 0, channels, finish.steps());
  });
}

}  // namespace graphrt
