// Vectors of 8-bit codes, which steps see as floats.
#pragma once

#include "base/halves.h"
#include "base/tensor.h"

namespace graphrt {

using ByteVec = uint8_t __attribute__((vector_size(kLanes)));

// GCC's own conversions between bytes and words go lane by lane, so x86 gets intrinsics.
INLINE IntVec widen(ByteVec bytes) {
#if defined(__AVX512F__)
  return reinterpret_cast<IntVec>(_mm512_maskz_cvtepu8_epi32(0xFFFF, reinterpret_cast<__m128i>(bytes)));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  return reinterpret_cast<IntVec>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(reinterpret_cast<int64_t>(bytes))));
#else
  return __builtin_convertvector(bytes, IntVec);
#endif
}

INLINE IntVec widen_signed(ByteVec bytes) {
#if defined(__AVX512F__)
  return reinterpret_cast<IntVec>(_mm512_maskz_cvtepi8_epi32(0xFFFF, reinterpret_cast<__m128i>(bytes)));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  return reinterpret_cast<IntVec>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(reinterpret_cast<int64_t>(bytes))));
#else
  return (widen(bytes) ^ 128) - 128;
#endif
}

// The low byte of each lane.
INLINE ByteVec narrow(IntVec words) {
#if defined(__AVX512F__)
  return reinterpret_cast<ByteVec>(_mm512_maskz_cvtepi32_epi8(0xFFFF, reinterpret_cast<__m512i>(words)));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  const __m256i low = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(words), _mm256_set1_epi32(0x0C080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  return reinterpret_cast<ByteVec>(_mm_cvtsi128_si64(both));
#else
  return __builtin_convertvector(words, ByteVec);
#endif
}

// The same for four vectors, plus `zero`.
INLINE void store_low_bytes(const IntVec (&words)[4], uint8_t zero, char* to) {
#if defined(__AVX512F__)
  const auto low = [&](int i) ALWAYS { return reinterpret_cast<__m512i>(words[i] & 255); };
  const __m512i mixed = _mm512_packus_epi16(_mm512_packus_epi32(low(0), low(1)), _mm512_packus_epi32(low(2), low(3)));
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to,
                      _mm512_add_epi8(_mm512_maskz_permutexvar_epi32(0xFFFF, order, mixed), _mm512_set1_epi8(zero)));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  const auto low = [&](int i) ALWAYS { return reinterpret_cast<__m256i>(words[i] & 255); };
  const __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(low(0), low(1)), _mm256_packus_epi32(low(2), low(3)));
  const __m256i bytes = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_add_epi8(bytes, _mm256_set1_epi8(zero)));
#else
  UNROLL
  for (int i = 0; i < 4; i++) {
    const ByteVec bytes = narrow(words[i]) + zero;
    std::memcpy(to + i * kLanes, &bytes, kLanes);
  }
#endif
}

// The low bytes of `words(index, lanes)` along `count` elements, plus `zero`.
template <class Words>
INLINE void write_codes(Index count, uint8_t zero, char* to, Words words) {
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    IntVec four[4];
    UNROLL
    for (int j = 0; j < 4; j++) four[j] = words(i + j * kLanes, kLanes);
    store_low_bytes(four, zero, to + i);
  }
  for_vectors(count - i, [=](Index j, Index lanes) ALWAYS {
    const ByteVec bytes = narrow(words(i + j, lanes)) + zero;
    std::memcpy(to + i + j, &bytes, lanes);
  });
}

template <Type kType>
INLINE Vec load_as(const char* from, Index lanes) {
  if constexpr (kType == Type::kFloat32) {
    return load(reinterpret_cast<const float*>(from), lanes);
  } else if constexpr (kType == Type::kBFloat16) {
    return BFloat16::widen(load_halves(from, lanes));
  } else {
    ByteVec bytes{};
    std::memcpy(&bytes, from, lanes >= kLanes ? kLanes : lanes);
    return __builtin_convertvector(kType == Type::kInt8 ? widen_signed(bytes) : widen(bytes), Vec);
  }
}

// `x` holds whole numbers that fit the codes, whether those are signed or not.
inline void store_codes(const float* x, Index count, char* to) {
  write_codes(count, 0, to,
              [=](Index i, Index lanes) ALWAYS { return __builtin_convertvector(load(x + i, lanes), IntVec); });
}

// x / scale, rounded to even, plus zero, as a code from kLowest on. NaN gives 0.
template <int kLowest>
INLINE Vec to_codes(Vec x, float scale, float zero) {
  const Vec steps = clamp(x / scale, kLowest - zero, kLowest + 255 - zero);
  return steps != steps ? Vec{} : (steps + kRounder) - (kRounder - zero);
}

INLINE Vec from_codes(Vec codes, float scale, float zero) { return (codes - zero) * scale; }

}  // namespace graphrt
