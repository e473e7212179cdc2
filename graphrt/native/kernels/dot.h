// The processor's dot products. Each adds to a lane the products of the few terms that lie in that lane of `x` and of
// `w`. The sums of 8-bit integers are exact.
#pragma once

#include "base/halves.h"
#include "base/system.h"

namespace graphrt {

typedef int32_t UnalignedIntVec __attribute__((vector_size(kLanes * 4), aligned(1)));

// Two terms a lane, as 16-bit numbers. Every processor has this.
struct PairDot {
  using Input = int16_t;
  static constexpr int kTerms = 2, kOffset = 0;  // An input is its code, as a uint8, less the offset.

  static INLINE IntVec load(const int8_t* w) {
#if defined(__AVX512F__)
    return reinterpret_cast<IntVec>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(w))));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
    return reinterpret_cast<IntVec>(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(w))));
#else
    int8_t __attribute__((vector_size(kLanes * 2))) bytes;
    std::memcpy(&bytes, w, sizeof bytes);
    using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
    return reinterpret_cast<IntVec>(__builtin_convertvector(bytes, Shorts));
#endif
  }

  // The assembly keeps GCC from reordering the sums, for which it has too few registers.
  static INLINE void add(IntVec& sums, IntVec x, IntVec w) {
#if defined(__AVX2__) && !defined(GRAPHRT_WIDE)
    IntVec products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(x), "v"(w));
#elif defined(__SSE2__) && !defined(GRAPHRT_WIDE)
    sums += reinterpret_cast<IntVec>(_mm_madd_epi16(reinterpret_cast<__m128i>(x), reinterpret_cast<__m128i>(w)));
#else
    sums += (x << 16 >> 16) * (w << 16 >> 16) + (x >> 16) * (w >> 16);
#endif
  }
};

// Four terms a lane, as bytes: VNNI, or NEON's dot product. As assembly, they need no build of their own.
struct QuadDot {
#if defined(__aarch64__)
  using Input = int8_t;
  static constexpr int kTerms = 4, kOffset = 128;
#else
  using Input = uint8_t;
  static constexpr int kTerms = 4, kOffset = 0;
#endif

  static bool available() {
#if defined(GRAPHRT_WIDE) || defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__AVX512F__)
    return processor().avx512_vnni;
#elif defined(__AVX2__)
    return processor().avx_vnni;
#else
    return processor().neon_dot;
#endif
  }

  static INLINE IntVec load(const int8_t* w) { return *reinterpret_cast<const UnalignedIntVec*>(w); }

  static INLINE void add(IntVec& sums, IntVec x, IntVec w) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
#elif defined(__AVX2__) && !defined(GRAPHRT_WIDE)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(w));
#elif defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
#elif defined(__aarch64__)
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
#else
    UNROLL
    for (int shift = 0; shift < 32; shift += 8) sums += (x >> shift & 255) * (w << (24 - shift) >> 24);
#endif
  }
};

// Without VNNI: four terms a lane, as two sums of 16 bits, one for terms 0 and 1 and one for terms 2 and 3. Several
// words are added up before those are widened. So of all the weights in one such sum, the positive ones may come to
// kRoom at most, and so may the negative ones. Only x86 has the instructions.
struct ShortDot : QuadDot {
  static constexpr int kRoom = 128;

#if defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  static constexpr bool kExists = true;

  // Volatile, since GCC would reorder these until it has too few registers.
  static INLINE void start(IntVec& shorts, IntVec x, IntVec w) {
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(shorts) : "v"(x), "v"(w));
  }
  static INLINE void add(IntVec& shorts, IntVec x, IntVec w) {
    IntVec products;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(shorts), "=&v"(products) : "v"(x), "v"(w));
  }
  static INLINE void widen(IntVec& sums, IntVec shorts) {
    static constexpr IntVec kOnes = IntVec{} + 0x10001;
    asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "+v"(shorts) : "m"(kOnes));
  }
#else
  static constexpr bool kExists = false;
  static void start(IntVec& shorts, IntVec x, IntVec w), add(IntVec& shorts, IntVec x, IntVec w);
  static void widen(IntVec& sums, IntVec shorts);
#endif
};

// Two bfloat16 terms a lane, with a float32 sum: AVX512-BF16, or NEON's. Elsewhere `add` stands in for the instruction,
// so that any machine can test the code around it.
struct BFloatDot {
  static bool available() {
#if defined(__AVX512F__)
    return processor().avx512_bf16;
#else
    return processor().neon_bf16;
#endif
  }

#if defined(__AVX512F__)
  static constexpr bool kStandsIn = false;
  static INLINE void add(Vec& sums, Vec x, Vec w) { asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w)); }
#elif defined(__aarch64__) && defined(__linux__)
  static constexpr bool kStandsIn = false;
  static INLINE void add(Vec& sums, Vec x, Vec w) {
    asm(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(x), "w"(w));
  }
#else
  static constexpr bool kStandsIn = true;
  static INLINE void add(Vec& sums, Vec x, Vec w) {
    sums += from_bits(bits_of(x) & 0xFFFF0000u) * from_bits(bits_of(w) & 0xFFFF0000u);
    sums += from_bits(bits_of(x) << 16) * from_bits(bits_of(w) << 16);
  }
#endif

  static INLINE HalfVec narrow(Vec x) {
#if defined(__AVX512F__)
    HalfVec rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
#else
    return BFloat16::narrow(x);
#endif
  }

  // Both rounded, with a lane of each in every word.
  static INLINE Vec interleave(Vec first, Vec second) {
    return from_bits(zero_extended(narrow(first)) | zero_extended(narrow(second)) << 16);
  }
};

INLINE void round_run(const float* from, Index count, uint16_t* to) {
  for_vectors(count, [=](Index i, Index lanes)
                         ALWAYS { store_halves(to + i, BFloatDot::narrow(load(from + i, lanes)), lanes); });
}

// Sixteen codes as inputs. `flip` makes a signed code unsigned.
template <class Dot>
INLINE void widen_codes(const uint8_t* from, uint8_t flip, typename Dot::Input* to) {
  uint8_t __attribute__((vector_size(16))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  bytes ^= static_cast<uint8_t>(flip ^ Dot::kOffset);
  if constexpr (Dot::kTerms == 4) {
    std::memcpy(to, &bytes, sizeof bytes);
  } else {
#if defined(__AVX2__)
    const auto shorts = _mm256_cvtepu8_epi16(reinterpret_cast<__m128i>(bytes));
#else
    using Shorts = int16_t __attribute__((vector_size(32)));
    const Shorts shorts = __builtin_convertvector(bytes, Shorts);
#endif
    std::memcpy(to, &shorts, sizeof shorts);
  }
}

inline bool has_quad_dot() { return QuadDot::available(); }

}  // namespace graphrt
