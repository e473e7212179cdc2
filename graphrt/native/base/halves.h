// Vectors of 16-bit floats. Widening is exact, and narrowing rounds to the nearest, ties to even. Both keep subnormal
// numbers, even under FlushSubnormals.
#pragma once

#include "base/simd.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace graphrt {

using HalfVec = uint16_t __attribute__((vector_size(kLanes * 2)));

INLINE BitsVec bits_of(Vec x) { return reinterpret_cast<BitsVec>(x); }
INLINE Vec from_bits(BitsVec bits) { return reinterpret_cast<Vec>(bits); }

// These two take as many lanes as are left.
INLINE HalfVec load_halves(const void* from, Index left = kLanes) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if (left < kLanes) return reinterpret_cast<HalfVec>(_mm256_maskz_loadu_epi16((1u << left) - 1, from));
#endif
  HalfVec v{};
  left >= kLanes ? std::memcpy(&v, from, sizeof v) : std::memcpy(&v, from, left * 2);
  return v;
}

INLINE void store_halves(void* to, HalfVec v, Index left = kLanes) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if (left < kLanes) return _mm256_mask_storeu_epi16(to, (1u << left) - 1, reinterpret_cast<__m256i>(v));
#endif
  left >= kLanes ? std::memcpy(to, &v, sizeof v) : std::memcpy(to, &v, left * 2);
}

// GCC would convert each half of the vector by itself.
INLINE BitsVec zero_extended(HalfVec h) {
#if defined(__AVX512F__)
  return reinterpret_cast<BitsVec>(_mm512_maskz_cvtepu16_epi32(0xFFFF, reinterpret_cast<__m256i>(h)));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  return reinterpret_cast<BitsVec>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(h)));
#else
  return __builtin_convertvector(h, BitsVec);
#endif
}

struct BFloat16 {
  static INLINE Vec widen(HalfVec h) { return from_bits(zero_extended(h) << 16); }
  static INLINE HalfVec narrow(Vec x) { return __builtin_convertvector(bits_of(round(x)) >> 16, HalfVec); }

  static INLINE Vec round(Vec x) {
    const BitsVec bits = bits_of(x);
    return from_bits((x != x ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u);
  }
};

// The values from `index` on, of floats or of bfloat16 that lie in pairs in the same words.
template <bool kIsRounded>
INLINE Vec load_values(const float* words, Index index, Index left = kLanes) {
  if (!kIsRounded) return load(words + index, left);
  return BFloat16::widen(load_halves(reinterpret_cast<const uint16_t*>(words) + index, left));
}

struct Float16 {
  static INLINE Vec widen(HalfVec h) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xFFFF, reinterpret_cast<__m256i>(h));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
    return _mm256_cvtph_ps(reinterpret_cast<__m128i>(h));
#elif defined(__aarch64__)
    return vcvt_f32_f16(reinterpret_cast<float16x4_t>(h));
#else
    const BitsVec bits = zero_extended(h), size = bits & 0x7FFFu;
    const Vec subnormal = __builtin_convertvector(reinterpret_cast<IntVec>(size), Vec) * 0x1p-24f;
    const BitsVec normal = size < 0x7C00u ? (size << 13) + kRebias : size << 13 | 0x7F800000u;
    return from_bits((size < 0x400u ? bits_of(subnormal) : normal) | (bits & 0x8000u) << 16);
#endif
  }

  static INLINE HalfVec narrow(Vec x) {
#if defined(__AVX512F__)
    return reinterpret_cast<HalfVec>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
    return reinterpret_cast<HalfVec>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return reinterpret_cast<HalfVec>(vcvt_f16_f32(x));
#else
    const Vec size = abs(x);
    const BitsVec subnormal = bits_of(size + 0.5f) - bits_of(splat(0.5f));  // Next to 0.5, a float's step is 2^-24.
    const BitsVec normal = (bits_of(size) - kRebias + 0xFFFu + (bits_of(size) >> 13 & 1u)) >> 13;
    const BitsVec beyond = size != size ? BitsVec{} + 0x7E00u : BitsVec{} + 0x7C00u;
    const BitsVec bits = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : beyond;
    return __builtin_convertvector(bits | (bits_of(x) >> 16 & 0x8000u), HalfVec);
#endif
  }

  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

}  // namespace graphrt
