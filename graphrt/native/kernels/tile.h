// The innermost loop of the matrix product, and what gemm.cc needs of gemm_narrow.cc.
#pragma once

#include "kernels/panels.h"

namespace graphrt {

struct Tile {
  const float* const* starts;
  Index pitch, runs;  // As in Rows, where the pitch is the count.
  Index begin, end;   // The part of each run that is summed.
  const float* b;
  const float* factors;  // As in Panels.
  float* kept;           // Where a keeping tile leaves the weights that it has widened.
  const float* initial;  // The bias, or the sums so far.
  Index initial_stride;
  float* c;
  Index c_stride;
  Index last_lanes;  // Of the last vector.
  uintptr_t ahead;   // The next panel is fetched meanwhile, a share by each tile.
  Index ahead_step;
};

using TileFunction = void (*)(const Tile&);

// How a tile reads its operands, and multiplies them. A vector of B takes so many words of 32 bits.
struct Floats {
  static constexpr Index kWords = kLanes;
  static INLINE Vec weights(const float* row, Index v, Index /*vectors*/, const float* /*factors*/) {
    return load(row + v * kLanes);
  }
  static INLINE Vec input(const float* a) { return splat(*a); }
  static INLINE void add(Vec& sums, Vec x, Vec w) { sums += x * w; }
};

template <class Terms, bool kKeeps, int kRows, int kVectors>
INLINE void accumulate(Vec (&sums)[kRows][kVectors], const float* const (&a)[kRows], Index k, const float* b,
                       const float* factors, float*& kept) {
  Vec weights[kVectors];
  UNROLL
  for (int v = 0; v < kVectors; v++) {
    weights[v] = Terms::weights(b, v, kVectors, factors);
    if constexpr (kKeeps) store(kept, weights[v]), kept += kLanes;
  }
  UNROLL
  for (int row = 0; row < kRows; row++) {
    const Vec x = Terms::input(a[row] + k);
    UNROLL
    for (int v = 0; v < kVectors; v++) Terms::add(sums[row][v], x, weights[v]);
  }
}

// A small tile keeps several sets of sums, since with one it would wait for each multiply-add to finish.
template <class Terms, int kRows, int kVectors, bool kPartial, bool kKeeps = false>
void multiply_tile(const Tile& tile) {
  constexpr int kSets = kRows * kVectors <= 2 ? 4 : kRows * kVectors <= 6 ? 2 : 1;
  constexpr Index kWidth = kVectors * Terms::kWords;
  auto lanes_of = [&](int v) { return kPartial && v == kVectors - 1 ? tile.last_lanes : kLanes; };
  Vec sums[kSets][kRows][kVectors] = {};
  if (tile.initial) {
    UNROLL
    for (int row = 0; row < kRows; row++) {
      UNROLL
      for (int v = 0; v < kVectors; v++) {
        sums[0][row][v] = load(tile.initial + row * tile.initial_stride + v * kLanes, lanes_of(v));
      }
    }
  }
  const float *b = tile.b, *const factors = tile.factors;
  float* kept = tile.kept;
  uintptr_t ahead = tile.ahead;
  const Index end = tile.end, ahead_step = tile.ahead_step;
  for (Index run = 0; run < tile.runs; run++) {
    const float* a[kRows];
    UNROLL
    for (int row = 0; row < kRows; row++) a[row] = tile.starts[run * tile.pitch + row];
    Index k = tile.begin;
    for (; k + 4 <= end; k += 4, b += 4 * kWidth) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        ahead += ahead_step;
        accumulate<Terms, kKeeps>(sums[i % kSets], a, k + i, b + i * kWidth, factors, kept);
      }
    }
    for (; k < end; k++, b += kWidth) accumulate<Terms, kKeeps>(sums[0], a, k, b, factors, kept);
  }
  float* const c = tile.c;
  const Index c_stride = tile.c_stride;
  UNROLL
  for (int row = 0; row < kRows; row++) {
    UNROLL
    for (int v = 0; v < kVectors; v++) {
      UNROLL
      for (int set = 1; set < kSets; set++) sums[0][row][v] += sums[set][row][v];
      store(c + row * c_stride + v * kLanes, sums[0][row][v], lanes_of(v));
    }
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
