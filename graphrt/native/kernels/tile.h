// The innermost loops of the matrix product, and what gemm.cc needs of gemm_narrow.cc.
#pragma once

#include "kernels/codes.h"
#include "kernels/finishing.h"
#include "kernels/panels.h"
#include "kernels/tile_avx2.h"

namespace graphrt {

constexpr int kTermsAtOnce = 4;
constexpr Index kRowsAhead = 2 * kTileRows;  // Of the result and the residual, for the tiles below.

// It leaves `at` and `ahead` as the next tile would need them.
using TileFunction = void (*)(Tile&);

// How a tile reads its operands, and multiplies them. A vector of B takes so many words of 32 bits.
struct Floats {
  static constexpr Index kWords = kLanes;
  static constexpr bool kRounds = false;  // Only then may the residual and the result be bfloat16.
  static INLINE Vec weights(const float* row, Index v, Index /*vectors*/) { return load(row + v * kLanes); }
  static INLINE Vec input(const float* a) { return splat(*a); }
  static INLINE void add(Vec& sums, Vec x, Vec w) {
#if defined(__AVX512F__)  // Left to itself, GCC passes the sums from one register to another, and spills some.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
#else
    sums += x * w;
#endif
  }
};

struct Halves : Floats {
  static constexpr Index kWords = kLanes / 2;
  static INLINE Vec weights(const float* row, Index v, Index) { return Float16::widen(load_halves(row + v * kWords)); }
};

// Each two vectors of a row share their words, the first in the low halves. Widening is then one instruction.
struct BrainHalves : Halves {
  static INLINE Vec weights(const float* row, Index v, Index vectors) {
    if ((v | 1) == vectors) return BFloat16::widen(load_halves(row + v * kWords));
    const BitsVec both = bits_of(load(row + v / 2 * kLanes));
    return from_bits(v % 2 ? both & 0xFFFF0000u : both << 16);
  }
};

// Their factors are left to the sums.
struct Bytes : Floats {
  static constexpr Index kWords = kLanes / 4;
  static INLINE Vec weights(const float* row, Index v, Index) {
    return load_as<Type::kInt8>(reinterpret_cast<const char*>(row + v * kWords), kLanes);
  }
};

template <class Terms, bool kKeeps>
constexpr bool kInAssembly =
    kHasAssembly &&
    (kKeeps ? std::is_same_v<Terms, BrainHalves> || std::is_same_v<Terms, Bytes> : std::is_same_v<Terms, Floats>);

template <class Terms, bool kKeeps, int kRows, int kVectors>
INLINE void accumulate(Vec (&sums)[kRows][kVectors], const float* const (&a)[kRows], Index k, const float* b,
                       float*& kept) {
  Vec weights[kVectors];
  UNROLL
  for (int v = 0; v < kVectors; v++) {
    weights[v] = Terms::weights(b, v, kVectors);
    if constexpr (kKeeps) store(kept, weights[v]), kept += kLanes;
  }
  UNROLL
  for (int row = 0; row < kRows; row++) {
    const Vec x = Terms::input(a[row] + k);
    UNROLL
    for (int v = 0; v < kVectors; v++) Terms::add(sums[row][v], x, weights[v]);
  }
}

// `visit(sum, offset, lanes)` for each vector of a tile whose rows are `stride` apart.
template <bool kPartial, int kRows, int kVectors, class Visit>
INLINE void each_vector(const Tile& tile, Vec (&sums)[kRows][kVectors], Index stride, Visit visit) {
  Index start = 0;
  UNROLL
  for (int row = 0; row < kRows; row++, start += stride) {
    UNROLL
    for (int v = 0; v < kVectors; v++) {
      visit(sums[row][v], start + v * kLanes, kPartial && v == kVectors - 1 ? tile.last_lanes : kLanes);
    }
  }
}

template <class Terms, bool kKeeps, int kSets, int kRows, int kVectors>
INLINE void sum_terms(Tile& tile, Vec (&sums)[kSets][kRows][kVectors]) {
  constexpr Index kWidth = kVectors * Terms::kWords;
  const float* b = tile.at.b;
  float* kept = tile.kept;
  uintptr_t ahead = tile.ahead;
  const Index end = tile.end, ahead_step = tile.ahead_step;
  for (Index run = 0; run < tile.runs; run++) {
    const float* a[kRows];
    UNROLL
    for (int row = 0; row < kRows; row++) a[row] = tile.at.starts[run * tile.pitch + row];
    Index k = tile.begin;
    for (; k + kTermsAtOnce <= end; k += kTermsAtOnce, b += kTermsAtOnce * kWidth) {
      UNROLL
      for (int i = 0; i < kTermsAtOnce; i++, ahead += ahead_step) {
        prefetch(ahead);
        accumulate<Terms, kKeeps>(sums[i % kSets], a, k + i, b + i * kWidth, kept);
      }
    }
    for (; k < end; k++, b += kWidth) accumulate<Terms, kKeeps>(sums[0], a, k, b, kept);
  }
  tile.ahead = ahead;
}

// What the tiles below will add and write.
template <class Terms, int kVectors>
INLINE void fetch_rows_below(const Tile& tile) {
  const auto fetch = [](const void* first, Index stride, Index size)
                         ALWAYS { prefetch_rows(first, stride, kTileRows, kVectors * kLanes * size, kRowsAhead); };
  const Finish& finish = tile.finish;
  Terms::kRounds&& finish.rounded ? fetch(tile.at.rounded, finish.rounded_stride * 2, 2)
                                  : fetch(tile.at.c, tile.c_stride * 4, 4);
  if (!finish.residual) return;
  Terms::kRounds&& finish.residual_size == 2 ? fetch(tile.at.residual, finish.residual_stride, 2)
                                             : fetch(tile.at.residual, finish.residual_stride, 4);
}

template <bool kIsRounded, bool kPartial, int kRows, int kVectors>
INLINE void add_residual(const Tile& tile, Vec (&sums)[kRows][kVectors]) {
  each_vector<kPartial>(tile, sums, tile.finish.residual_stride / (kIsRounded ? 2 : 4),
                        [from = reinterpret_cast<const float*>(tile.at.residual)](Vec& sum, Index at, Index lanes)
                            ALWAYS { sum += load_values<kIsRounded>(from, at, lanes); });
}

template <class Terms, bool kPartial, int kRows, int kVectors>
INLINE void finish_tile(Tile& tile, Vec (&sums)[kRows][kVectors]) {
  auto& [starts, b, initial, residual, c, rounded] = tile.at;
  if (const float* from = tile.factors) {
    each_vector<false>(tile, sums, 0, [=](Vec& sum, Index at, Index) ALWAYS { sum *= load(from + at); });
  }
  if (const float* from = initial) {
    each_vector<kPartial>(tile, sums, tile.initial_stride,
                          [=](Vec& sum, Index at, Index lanes) ALWAYS { sum += load(from + at, lanes); });
    initial += tile.step.initial;
  }
  if (residual) {
    const bool is_rounded = Terms::kRounds && tile.finish.residual_size == 2;
    is_rounded ? add_residual<true, kPartial>(tile, sums) : add_residual<false, kPartial>(tile, sums);
    residual += tile.step.residual;
  }
  activate(sums, tile.finish);
  if (Terms::kRounds && rounded) {
    each_vector<kPartial>(tile, sums, tile.finish.rounded_stride,
                          [to = rounded](Vec& sum, Index at, Index lanes)
                              ALWAYS { store_halves(to + at, BFloatDot::narrow(sum), lanes); });
    rounded += tile.step.rounded;
  } else {
    each_vector<kPartial>(tile, sums, tile.c_stride,
                          [to = c](Vec& sum, Index at, Index lanes) ALWAYS { store(to + at, sum, lanes); });
  }
  starts += tile.step.starts, b += tile.step.b, c += tile.step.c;
}

// A small tile keeps several sets of sums, since with one it would wait for each multiply-add to finish.
template <class Terms, int kRows, int kVectors, bool kPartial, bool kKeeps = false>
void multiply_tile(Tile& tile) {
  constexpr int kSets = kRows * kVectors <= 2 ? 4 : kRows * kVectors <= 6 ? 2 : 1;
  constexpr bool kIsWhole = kRows == kTileRows && kVectors == kTileVectors;
  for (Index left = tile.count; left > 0; left--) {
    Vec sets[kSets][kRows][kVectors] = {};
    auto& sums = sets[0];
    if constexpr (kRows == kTileRows) fetch_rows_below<Terms, kVectors>(tile);
    if constexpr (kIsWhole && kInAssembly<Terms, kKeeps>) {
      sum_terms_in_assembly<kLanes / Terms::kWords / 2>(tile, sums);
    } else {
      sum_terms<Terms, kKeeps>(tile, sets);
    }
    UNROLL
    for (int i = kRows * kVectors; i < kSets * kRows * kVectors; i++) {
      sums[i / kVectors % kRows][i % kVectors] += sets[i / kVectors / kRows][i / kVectors % kRows][i % kVectors];
    }
    finish_tile<Terms, kPartial>(tile, sums);
  }
}

// For a narrow format. `shape` counts tiles by their rows, and then by their vectors.
TileFunction narrow_tile(Format format, Index shape);

// A tile of kTileRows, for a format that is widened, which leaves the weights as float32 for the tiles below it.
TileFunction keeping_tile(Format format, Index vectors);

// `pack_panel` for the narrow formats.
void pack_narrow_panel(const Matrix& b, const float* factors, const Panels& panels, Index first_row, Index column);

// `a` rounded to bfloat16. A copy lasts until this thread's next call.
Rows in_pairs(const Rows& a);

// `multiply` for kTiles.
void multiply_on_tiles(const Rows& a, const Panels& b, Index first, Index last, const Sums& c);

}  // namespace graphrt
