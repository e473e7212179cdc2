// The sums of AVX2's whole tile of float32, in assembly. It fills all 16 registers, and compilers then pass sums from
// one to another, or spill some.
#pragma once

#include "base/simd.h"
#include "kernels/tile_operands.h"

namespace graphrt {

// AddressSanitizer cannot see into assembly, so it gets the plain loop.
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(GRAPHRT_WIDE) && !defined(__SANITIZE_ADDRESS__)
constexpr bool kHasAssembly = true;
constexpr BitsVec kHighHalves = BitsVec{} + 0xFFFF0000u;

// The operands 0 to 11 are the sums. r8 to r13 point at the rows, ymm13 and ymm14 hold weights, and ymm15 an input.
// clang-format off
#define CLEAR(left, right) "vxorps %" #left ", %" #left ", %" #left "\n vxorps %" #right ", %" #right ", %" #right "\n"
#define POINT(row, at) "mov " #at "*8(%[starts]), %%" #row "\n"
#define ROW(term, row, left, right)                          \
  "vbroadcastss " #term "*4(%%" #row ", %[k], 4), %%ymm15\n" \
  "vfmadd231ps %%ymm13, %%ymm15, %" #left "\n"               \
  "vfmadd231ps %%ymm14, %%ymm15, %" #right "\n"
#define WEIGHTS(term)                                                                       \
  ".if %c[narrowing] == 0\n"                                                                \
  "vmovups " #term "*64(%[b]), %%ymm13\n vmovups " #term "*64+32(%[b]), %%ymm14\n"          \
  ".elseif %c[narrowing] == 1\n"                                                            \
  "vmovups " #term "*32(%[b]), %%ymm13\n"                                                   \
  "vpand %[high], %%ymm13, %%ymm14\n vpslld $16, %%ymm13, %%ymm13\n"                        \
  ".else\n"                                                                                 \
  "vpmovsxbd " #term "*16(%[b]), %%ymm13\n vpmovsxbd " #term "*16+8(%[b]), %%ymm14\n"       \
  "vcvtdq2ps %%ymm13, %%ymm13\n vcvtdq2ps %%ymm14, %%ymm14\n"                               \
  ".endif\n"                                                                                \
  ".if %c[narrowing]\n"                                                                     \
  "vmovups %%ymm13, " #term "*64(%[kept])\n vmovups %%ymm14, " #term "*64+32(%[kept])\n"    \
  ".endif\n"
#define TERM(term) WEIGHTS(term)                                  \
  ROW(term, r8, 0, 1)  ROW(term, r9, 2, 3)  ROW(term, r10, 4, 5)  \
  ROW(term, r11, 6, 7) ROW(term, r12, 8, 9) ROW(term, r13, 10, 11)
#define ADVANCE(terms)                                                              \
  "add $" #terms ", %[k]\n add $" #terms "*64 >> %c[narrowing], %[b]\n"                \
  ".if %c[narrowing]\n add $" #terms "*64, %[kept]\n .endif\n"

// With a narrowing of 1 or 2, the weights are bfloat16 or int8, and it is a keeping tile.
template <int kNarrowing>
INLINE void sum_terms_in_assembly(Tile& tile, Vec (&s)[6][2]) {
  const Index begin = tile.begin, last_four = tile.end - 4, end = tile.end, pitch = tile.pitch * 8;
  const float *const *starts = tile.at.starts, *b = tile.at.b;
  float* kept = tile.kept;
  Index runs = tile.runs, k;
  asm(CLEAR(0, 1) CLEAR(2, 3) CLEAR(4, 5) CLEAR(6, 7) CLEAR(8, 9) CLEAR(10, 11)
      "jmp 5f\n"
      "1:\n"  // A run.
      POINT(r8, 0) POINT(r9, 1) POINT(r10, 2) POINT(r11, 3) POINT(r12, 4) POINT(r13, 5)
      "add %[pitch], %[starts]\n"
      "mov %[begin], %[k]\n"
      "cmp %[last_four], %[k]\n jg 3f\n"
      ".p2align 5\n"
      "2:\n"  // Four terms.
      "prefetcht1 (%[ahead])\n prefetcht1 (%[ahead], %[step], 2)\n lea (%[ahead], %[step], 4), %[ahead]\n"
      TERM(0) TERM(1) TERM(2) TERM(3)
      ADVANCE(4)
      "cmp %[last_four], %[k]\n jle 2b\n"
      "3:\n"
      "cmp %[end], %[k]\n jge 5f\n"
      "4:\n"  // One of the terms that are left.
      TERM(0)
      ADVANCE(1)
      "cmp %[end], %[k]\n jl 4b\n"
      "5:\n"
      "subq $1, %[runs]\n jge 1b\n"
      : "=&x"(s[0][0]), "=&x"(s[0][1]), "=&x"(s[1][0]), "=&x"(s[1][1]), "=&x"(s[2][0]), "=&x"(s[2][1]),
        "=&x"(s[3][0]), "=&x"(s[3][1]), "=&x"(s[4][0]), "=&x"(s[4][1]), "=&x"(s[5][0]), "=&x"(s[5][1]),
        [k] "=&r"(k), [b] "+&r"(b), [starts] "+&r"(starts), [ahead] "+&r"(tile.ahead), [kept] "+&r"(kept),
        [runs] "+m"(runs)
      : [step] "r"(tile.ahead_step), [begin] "m"(begin), [last_four] "m"(last_four), [end] "m"(end), [pitch] "m"(pitch),
        [high] "m"(kHighHalves), [narrowing] "i"(kNarrowing)
      : "r8", "r9", "r10", "r11", "r12", "r13", "xmm13", "xmm14", "xmm15", "cc", "memory");
}
// clang-format on

#undef CLEAR
#undef POINT
#undef ROW
#undef WEIGHTS
#undef TERM
#undef ADVANCE
#else
constexpr bool kHasAssembly = false;
template <int kNarrowing, class Sums>
void sum_terms_in_assembly(Tile&, Sums&);
#endif

}  // namespace graphrt
