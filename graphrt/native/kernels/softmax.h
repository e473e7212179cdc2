// The passes over a row that softmax and attention share.
#pragma once

#include "kernels/functions.h"

namespace graphrt {

// The largest of `term(index, lanes)` along a row. A NaN is skipped here, and comes back through its own difference
// from the result.
template <class Term>
INLINE float largest_along(Index length, Term term) {
  Vec tops[] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
  Index i = 0;
  for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
    UNROLL
    for (int j = 0; j < 4; j++) tops[j] = at_least(tops[j], term(i + j * kLanes, kLanes));
  }
  for (; i < length; i += kLanes) tops[0] = at_least(tops[0], keep(term(i, length - i), length - i, -kInfinity));
  const auto larger = [](Vec a, Vec b) { return at_least(a, b); };
  return fold_lanes(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])), larger);
}

INLINE float largest(const float* x, Index length) {
  return largest_along(length, [=](Index i, Index lanes) ALWAYS { return load(x + i, lanes); });
}

// `put(index, powers, lanes)` with exp((x - top) * scale), for a positive scale. Gives each lane's sum. A long row is
// summed in parts, which keeps the error small.
template <class Put>
INLINE Vec exponentiate(const float* x, Index length, float top, float scale, Put put) {
  constexpr Index kAtOnce = 4, kPart = 256 * kLanes;  // Several vectors, as in `map_vectors`.
  const float factor = scale * 1.44269504f;
  Vec total{};
  for (Index i = 0; i < length;) {
    const Index end = length - i < kPart ? length : i + kPart;
    Vec sums{};
    for (; i + kAtOnce * kLanes <= end; i += kAtOnce * kLanes) {
      Vec powers[kAtOnce];
      UNROLL
      for (int j = 0; j < kAtOnce; j++) powers[j] = decay(load(x + i + j * kLanes) - top, factor);
      UNROLL
      for (int j = 0; j < kAtOnce; j++) put(i + j * kLanes, powers[j], kLanes);
      sums += (powers[0] + powers[1]) + (powers[2] + powers[3]);
    }
    for (; i < end; i += kLanes) {
      const Vec powers = keep(decay(load(x + i, end - i) - top, factor), end - i, 0);
      put(i, powers, end - i), sums += powers;
    }
    total += sums;
  }
  return total;
}

// y = exp(x - top), which may be done in place. Gives the sum.
INLINE float exponentiate_row(const float* x, Index length, float top, float* y) {
  return sum_lanes(
      exponentiate(x, length, top, 1, [=](Index i, Vec powers, Index lanes) ALWAYS { store(y + i, powers, lanes); }));
}

inline void scale_row(float* row, Index count, float factor) {
  for_vectors(count, [=](Index at, Index lanes) { store(row + at, load(row + at, lanes) * factor, lanes); });
}

}  // namespace graphrt
