// Activations and transcendental functions of a vector, to within a few units in the last place. NaN stays NaN.
#pragma once

#include "base/simd.h"
#include "kernels/normal.h"

namespace graphrt {

INLINE Vec relu(Vec x) { return x <= 0.f ? Vec{} : x; }
INLINE Vec hard_sigmoid(Vec x, float alpha, float beta) { return clamp(x * alpha + beta, 0, 1); }
INLINE Vec hard_swish(Vec x, float alpha, float beta) { return x * hard_sigmoid(x, alpha, beta); }

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

INLINE IntVec whole_number(Vec rounded) {
  return reinterpret_cast<IntVec>(reinterpret_cast<BitsVec>(rounded) - 0x4B400000u);
}

// log(2) in two parts, so that a whole number times the first is exact.
constexpr float kLog2High = 0.693145752f, kLog2Low = 1.42860677e-6f;

// exp(x) = 2^power * (1 + excess)
struct SplitExp {
  IntVec power;
  Vec excess;
};

INLINE SplitExp split_exp(Vec x) {
  const Vec rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vec r = x - n * kLog2High - n * kLog2Low;
  const Vec tail = polynomial(r, 0.49999994f, 0.166665211f, 0.041668389f, 0.008368738f, 0.00138145697f);
  return {whole_number(rounded), tail * (r * r) + r};
}

// -127 gives 0, and 128 infinity.
INLINE Vec two_to(IntVec power) { return reinterpret_cast<Vec>((reinterpret_cast<BitsVec>(power) + 127u) << 23); }

// For r from -0.5 to 0.5.
INLINE Vec two_to_fraction(Vec r) {
  return polynomial(r, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151765f, 0.00132647424f);
}

INLINE Vec exp(Vec x) {
  const auto [power, excess] = split_exp(clamp(x, -105.f, 89.f));
  return (excess + 1.f) * two_to(power >> 1) * two_to(power - (power >> 1));
}

// Adding this rounds to a whole number, and leaves it in the low bits as a float's exponent has it.
constexpr float kExponentRounder = kRounder + 127;

// 2 to that whole number. -127 gives 0, and 128 infinity.
INLINE Vec two_to_rounded(Vec rounded) { return reinterpret_cast<Vec>(reinterpret_cast<BitsVec>(rounded) << 23); }

// exp(sign * x), but 0 below 1e-38 and infinite above 2e38.
template <int kSign = 1>
INLINE Vec quick_exp(Vec x) {
  x = kSign > 0 ? clamp(x, -88.f, 88.8f) : clamp(x, -88.8f, 88.f);
  const Vec rounded = x * (kSign * 1.44269504f) + kExponentRounder, n = rounded - kExponentRounder;
  const Vec r = x - n * (kSign * kLog2High) - n * (kSign * kLog2Low);
  return polynomial(r, 1.f, kSign * 0.999999745f, 0.499991502f, kSign * 0.166676357f, 0.0418979510f,
                    kSign * 0.00829032422f) *
         two_to_rounded(rounded);
}

// 2 to the power x * factor, which must not be above 0. Beyond -126 it is 0.
INLINE Vec decay(Vec x, float factor) {
#if defined(__AVX512F__)  // These two instructions take an infinite power too. They may give subnormal numbers.
  const Vec power = x * factor, fraction = _mm512_maskz_reduce_ps(0xFFFF, power, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_scalef_ps(0xFFFF, two_to_fraction(fraction),
                                _mm512_maskz_roundscale_ps(0xFFFF, power, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec power = at_least(x * factor, splat(-127.f)), rounded = power + kExponentRounder;
  return two_to_fraction(power - (rounded - kExponentRounder)) * two_to_rounded(rounded);
#endif
}

// For x up to 88.
INLINE Vec expm1(Vec x) {
  const auto [power, excess] = split_exp(at_least(x, splat(-30.f)));
  const Vec scale = two_to(power);
  return excess * scale + (scale - 1.f);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + quick_exp<-1>(x)); }
INLINE Vec silu(Vec x) { return x / (1.f + quick_exp<-1>(x)); }

INLINE Vec tanh(Vec x) {
  const Vec grown = expm1(2.f * at_most(abs(x), splat(10.f)));
  return with_sign_of(grown / (grown + 2.f), x);
}

// A quotient of two short polynomials, which run side by side.
INLINE Vec erf(Vec x) {
  const Vec z = x * x;
  const Vec above =
      polynomial(z, 1.12837911f, 0.189668626f, 0.0526683033f, 0.00373841892f, 0.000285063084f, 2.06644904e-06f);
  const Vec below = polynomial(z, 1.f, 0.501422226f, 0.113819681f, 0.0149144223f, 0.00115739251f, 3.82698199e-05f);
  return z > 15.2f ? with_sign_of(splat(1), x) : clamp(x * above / below, -1, 1);
}

// max(x, 0) - |x| P(-|x|), which does not cancel in the tail as 1 + erf would. The logarithm of that probability is
// nearly a polynomial, whose even and odd terms run side by side. Beyond 6, the second term is under 1e-8.
INLINE Vec gelu(Vec x) {
  if (kHasPieces) return x * from_pieces(kProbabilityBelow, x);
  const Vec a = abs(x) > 6.f ? Vec{} : abs(x), z = a * a;
  const Vec even = polynomial(z, -0.999999642f, -0.459099829f, 0.00740078371f, -0.000115698283f, -3.04561081e-06f);
  const Vec odd = polynomial(z, -1.15112114f, -0.0527724586f, -0.000352125615f, 2.98182185e-05f, 1.22003669e-07f);
  const Vec log2 = even + a * odd;
  const Vec rounded = log2 + kExponentRounder, tail = two_to_fraction(log2 - (rounded - kExponentRounder));
  return (0.5f * x + 0.5f * abs(x)) - (a * two_to_rounded(rounded)) * tail;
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
