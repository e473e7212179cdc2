// The one vector type under every kernel. Its width follows the instruction set that this build is for.
#pragma once

#if defined(GRAPHRT_SHARED)
#error "This file is compiled once for all instruction sets, so it cannot hold vectors. Call a function of kernels/."
#endif

#include "base/index.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 32")

namespace graphrt {

// GRAPHRT_WIDE gives any machine AVX-512's lanes and tiles, so that it can test them.
#if defined(__AVX512F__) || defined(GRAPHRT_WIDE)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
using BitsVec = uint32_t __attribute__((vector_size(kLanes * 4)));
// Clang silently ignores an alignment in a `using`, so each unaligned vector is a typedef.
typedef float UnalignedVec __attribute__((vector_size(kLanes * 4), aligned(4)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// Into the second cache. The address need not exist.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

INLINE IntVec lanes_below(Index count) {
  IntVec lanes;
  UNROLL
  for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
  return lanes < static_cast<int32_t>(count);
}

// The first `count` lanes, from 1 to kLanes; the others are 0. No byte past them is touched. (AddressSanitizer cannot
// see into a masked load, so it gets the loop.)
INLINE Vec load_some(const float* from, Index count) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE) && !defined(__SANITIZE_ADDRESS__)
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(lanes_below(count)));
#else
  Vec v{};
  for (Index lane = 0; lane < count; lane++) v[lane] = from[lane];
  return v;
#endif
}

INLINE void store_some(float* to, Vec v, Index count) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), v);
#else  // AVX2 has a masked store too, but it is slow on AMD's cores.
  const char* from = reinterpret_cast<const char*>(&v);
  UNROLL
  for (Index piece = kLanes; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(to, from, piece * 4);
      to += piece, from += piece * 4;
    }
  }
#endif
}

// These take as many lanes as are left, which may be more than a vector holds.
INLINE Vec load(const float* from, Index left) { return left >= kLanes ? load(from) : load_some(from, left); }
INLINE void store(float* to, Vec v, Index left) { left >= kLanes ? store(to, v) : store_some(to, v, left); }
INLINE Vec keep(Vec v, Index left, float others) { return left >= kLanes ? v : lanes_below(left) ? v : splat(others); }

// Call `body(index, lanes)` along `count` elements. It is inlined twice, so that whole vectors pay for no check.
template <class Body>
INLINE void for_vectors(Index count, Body body) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// `body(channel)` for whole vectors of at least kLanes channels. The last one overlaps the one before it.
template <class Body>
INLINE void for_channels(Index channels, Body body) {
  for (Index next = 0; next < channels; next += kLanes) body(next + kLanes < channels ? next : channels - kLanes);
}

INLINE void copy_floats(const float* from, Index count, float* to) {
  for_vectors(count, [=](Index i, Index lanes) ALWAYS { store(to + i, load(from + i, lanes), lanes); });
}

// `to[i] = function(from[i])`, where `to` may be `from`. A long function waits for its own steps, and the core cannot
// look far enough ahead to begin the next. So several vectors are loaded at once, for the compiler to interleave.
template <class Function>
INLINE void map_vectors(const float* from, Index count, float* to, Function function) {
  constexpr int kAtOnce = 4;
  for (; count >= kAtOnce * kLanes; count -= kAtOnce * kLanes, from += kAtOnce * kLanes, to += kAtOnce * kLanes) {
    Vec some[kAtOnce];
    UNROLL
    for (int i = 0; i < kAtOnce; i++) some[i] = function(load(from + i * kLanes));
    UNROLL
    for (int i = 0; i < kAtOnce; i++) store(to + i * kLanes, some[i]);
  }
  for (Index i = 0; i < count; i += kLanes) store(to + i, function(load(from + i, count - i)), count - i);
}

// A NaN in `x` stays, and one in the bound is ignored. That is one instruction on x86, which GCC does not find.
#if defined(__AVX512F__)
INLINE Vec at_least(Vec x, Vec low) { return _mm512_maskz_max_ps(0xFFFF, low, x); }
INLINE Vec at_most(Vec x, Vec high) { return _mm512_maskz_min_ps(0xFFFF, high, x); }
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }
#else
INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
#endif
INLINE Vec clamp(Vec x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }

// A NaN on either side stays.
INLINE Vec maximum(Vec x, Vec y) { return y != y ? y : at_least(x, y); }
INLINE Vec minimum(Vec x, Vec y) { return y != y ? y : at_most(x, y); }

INLINE Vec abs(Vec x) { return reinterpret_cast<Vec>(reinterpret_cast<BitsVec>(x) & 0x7FFFFFFFu); }
INLINE Vec with_sign_of(Vec magnitude, Vec x) {
  return reinterpret_cast<Vec>(reinterpret_cast<BitsVec>(abs(magnitude)) |
                               (reinterpret_cast<BitsVec>(x) & 0x80000000u));
}

// The lanes at `places`, which count through `first` and then `second`. Each compiler's builtin is its own.
template <class Vector, class Places>
INLINE Vector shuffle(Vector first, Vector second, Places places) {
#if defined(__clang__)
  constexpr int kCount = sizeof first / sizeof first[0];
  Vector picked;
  UNROLL
  for (int i = 0; i < kCount; i++) picked[i] = (places[i] < kCount ? first : second)[places[i] % kCount];
  return picked;
#else
  return __builtin_shuffle(first, second, places);
#endif
}

// The items of a table of two vectors, by the lowest bits of `places`.
INLINE Vec look_up(const float* table, IntVec places) {
#if defined(__AVX512F__)
  return _mm512_permutex2var_ps(load(table), reinterpret_cast<__m512i>(places), load(table + kLanes));
#else
  return shuffle(load(table), load(table + kLanes), places & int{2 * kLanes - 1});
#endif
}

// Combine the lanes pairwise, with a function of two vectors.
template <class Combine>
INLINE float fold_lanes(Vec v, Combine combine) {
  UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vec partners;
    UNROLL
    for (int lane = 0; lane < kLanes; lane++) partners[lane] = v[lane ^ distance];
    v = combine(v, partners);
  }
  return v[0];
}

INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; });
}

INLINE bool any_lane(IntVec bits) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(GRAPHRT_WIDE)
  return !_mm256_testz_si256(reinterpret_cast<__m256i>(bits), reinterpret_cast<__m256i>(bits));
#else
  return sum_lanes(bits != 0 ? splat(1) : Vec{}) != 0;
#endif
}

// While this lives, subnormal numbers count as zero on this thread. Trained weights hold many, and on Intel's cores
// each one slows a product a hundredfold.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#else
 public:
  FlushSubnormals() {}
#endif
};

}  // namespace graphrt
