#include "kernels/norm.h"

#include <algorithm>
#include <cmath>

#include "base/threads.h"
#include "kernels/functions.h"

namespace graphrt {
namespace {

// The sum of `term(index, lanes)` along a row. A long row is summed in parts, which keeps the error small.
template <class Term>
INLINE float sum_along(Index length, Term term) {
  constexpr Index kPart = 128 * kLanes;
  double total = 0;
  for (Index start = 0; start < length; start += kPart) {
    const Index end = std::min(start + kPart, length);
    Vec even{}, odd{};
    Index i = start;
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) even += term(i, kLanes), odd += term(i + kLanes, kLanes);
    for (; i < end; i += kLanes) even += keep(term(i, end - i), end - i, 0);
    total += sum_lanes(even + odd);
  }
  return static_cast<float>(total);
}

// A NaN is skipped here, and comes back through its own difference from the result.
INLINE float largest(const float* x, Index length) {
  Vec even = splat(-kInfinity), odd = even;
  Index i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
    even = at_least(even, load(x + i)), odd = at_least(odd, load(x + i + kLanes));
  }
  for (; i < length; i += kLanes) even = at_least(even, keep(load(x + i, length - i), length - i, -kInfinity));
  return fold_lanes(at_least(even, odd), [](Vec a, Vec b) { return at_least(a, b); });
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

}  // namespace

float exponentiate_row(const float* x, Index length, float* y) {
  const float top = largest(x, length);
  return sum_along(length, [&](Index i, Index lanes) __attribute__((always_inline)) {
    const Vec power = quick_exp(load(x + i, lanes) - top);
    store(y + i, power, lanes);
    return power;
  });
}

void softmax(const float* x, Index rows, Index length, float* y) {
  each_row(rows, length, 10, [=](Index at) {
    const FlushSubnormals flush;
    const float inverse = 1 / exponentiate_row(x + at, length, y + at);
    for_vectors(length, [&](Index i, Index lanes) { store(y + at + i, load(y + at + i, lanes) * inverse, lanes); });
  });
}

void log_softmax(const float* x, Index rows, Index length, float* y) {
  each_row(rows, length, 12, [=](Index at) { log_softmax_row(x + at, length, y + at); });
}

void normalize(const float* x, Index rows, Index length, bool centre, float epsilon, const float* scale,
               const float* bias, float* y) {
  each_row(rows, length, 4, [=](Index at) {
    const float* row = x + at;
    const float mean =
        centre ? sum_along(length, [&](Index i, Index lanes) { return load(row + i, lanes); }) / length : 0;
    const float squares = sum_along(length, [&](Index i, Index lanes) {
      const Vec centred = load(row + i, lanes) - mean;
      return centred * centred;
    });
    const float inverse = 1 / std::sqrt(squares / length + epsilon);
    for_vectors(length, [=](Index i, Index lanes) __attribute__((always_inline)) {
      Vec v = (load(row + i, lanes) - mean) * inverse;
      if (scale) v *= load(scale + i, lanes);
      store(y + at + i, bias ? v + load(bias + i, lanes) : v, lanes);
    });
  });
}

}  // namespace graphrt
