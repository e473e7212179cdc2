// Transcendental functions of a vector, to within a few units in the last place. NaN stays NaN.
#pragma once

#include "base/simd.h"

namespace graphrt {

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

// exp(x) = 2^power * (1 + excess)
struct SplitExp {
  IntVec power;
  Vec excess;
};

INLINE SplitExp split_exp(Vec x) {
  constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 leaves a whole number in the low bits.
  const Vec rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vec r = x - n * 0.693145752f - n * 1.42860677e-6f;  // log(2) in two parts, so that the first product is exact.
  const Vec tail = polynomial(r, 0.49999994f, 0.166665211f, 0.041668389f, 0.008368738f, 0.00138145697f);
  return {reinterpret_cast<IntVec>(reinterpret_cast<BitsVec>(rounded) - 0x4B400000u), tail * (r * r) + r};
}

// -127 gives 0, and 128 infinity.
INLINE Vec two_to(IntVec power) { return reinterpret_cast<Vec>((reinterpret_cast<BitsVec>(power) + 127u) << 23); }

INLINE Vec exp(Vec x) {
  const auto [power, excess] = split_exp(clamp(x, -105.f, 89.f));
  return (excess + 1.f) * two_to(power >> 1) * two_to(power - (power >> 1));
}

// `exp`, but 0 below 1e-38 and infinite above 2e38.
INLINE Vec quick_exp(Vec x) {
  const auto [power, excess] = split_exp(clamp(x, -88.f, 88.8f));
  return (excess + 1.f) * two_to(power);
}

// For x up to 88.
INLINE Vec expm1(Vec x) {
  const auto [power, excess] = split_exp(at_least(x, splat(-30.f)));
  const Vec scale = two_to(power);
  return excess * scale + (scale - 1.f);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + quick_exp(-x)); }
INLINE Vec silu(Vec x) { return x / (1.f + quick_exp(-x)); }

INLINE Vec tanh(Vec x) {
  const Vec grown = expm1(2.f * at_most(abs(x), splat(10.f)));
  return with_sign_of(grown / (grown + 2.f), x);
}

// 1 - erf(a) for a >= 0, to 1e-7 absolute.
INLINE Vec erfc(Vec a) {
  const Vec bounded = at_most(a, splat(4.2f));
  const Vec slope = polynomial(bounded, -1.12838125f, -0.636582077f, -0.10299547f, 0.0197386015f, -0.000673247036f,
                               -0.00100323663f, 0.000337422913f, -4.9215505e-05f, 2.84335601e-06f);
  const auto [power, excess] = split_exp(bounded * slope);
  return a > 4.2f ? Vec{} : (excess + 1.f) * two_to(power);
}

INLINE Vec erf(Vec x) {
  const Vec near_zero =
      x * polynomial(x * x, 1.12837911f, -0.376125246f, 0.112821408f, -0.0267789047f, 0.00501195528f, -0.000609031937f);
  return abs(x) < 0.9f ? near_zero : with_sign_of(1.f - erfc(abs(x)), x);
}

INLINE Vec gelu(Vec x) {
  const Vec tail = 0.5f * erfc(abs(x) * 0.707106781f);
  return x * (x > 0.f ? 1.f - tail : tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
INLINE Vec gelu_tanh(Vec x) { return x / (1.f + quick_exp(x * (x * x * -0.0713548163f - 1.59576912f))); }

// tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2).
INLINE Vec mish(Vec x) {
  const Vec e = quick_exp(at_most(x, splat(20.f))), n = e * (e + 2.f);
  return x * (n / (n + 2.f));
}

INLINE Vec sqrt(Vec x) {
  UNROLL
  for (int lane = 0; lane < kLanes; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace graphrt
